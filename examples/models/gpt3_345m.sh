#!/usr/bin/env bash
# GPT 345M on eight GPUs. launch.sh lists the variables.
set -euo pipefail
source "$(dirname "$0")/launch.sh"
: "${NODES:=1}" "${GPUS:=8}" "${TOKENIZER:=openai-community/gpt2}"

launch --num-layers 24 --hidden-size 1024 --num-attention-heads 16 \
    --seq-length 2048 --max-position-embeddings 2048 \
    --micro-batch-size 8 --global-batch-size 256 --train-iters 100000 \
    --lr 3e-4 --min-lr 3e-5 --lr-warmup-iters 750 --use-distributed-optimizer "$@"
