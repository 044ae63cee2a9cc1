#!/usr/bin/env bash
# Llama 3 8B on eight GPUs of 80 GB. launch.sh lists the variables.
set -euo pipefail
source "$(dirname "$0")/launch.sh"
: "${NODES:=1}" "${GPUS:=8}" "${TOKENIZER:=meta-llama/Meta-Llama-3-8B}"

launch "${LLAMA[@]}" --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 \
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 --rotary-base 500000 \
    --seq-length 8192 --max-position-embeddings 8192 --reset-attention-mask \
    --micro-batch-size 1 --global-batch-size 512 --train-iters 500000 \
    --lr 3e-4 --min-lr 3e-5 --lr-warmup-iters 2000 \
    --tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap \
    --use-distributed-optimizer --overlap-param-gather "$@"
