#!/usr/bin/env bash
# The quickstart with 8 experts in each layer. A token visits 2, which together are as wide as the
# quickstart's MLP. Arguments go to pretrain_gpt.py, so these work too:
#
#   RANKS=2 examples/moe.sh --expert-model-parallel-size 2
#   examples/moe.sh --optimizer muon --muon-extra-scale-factor 0.2
set -euo pipefail
exec bash "$(dirname "$0")/quickstart.sh" \
    --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 160 \
    --moe-aux-loss-coeff 1e-2 --moe-z-loss-coeff 1e-3 "$@"
