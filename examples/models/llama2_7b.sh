#!/usr/bin/env bash
# Llama 2 7B on eight GPUs of 80 GB. launch.sh lists the variables.
set -euo pipefail
source "$(dirname "$0")/launch.sh"
: "${NODES:=1}" "${GPUS:=8}" "${TOKENIZER:=meta-llama/Llama-2-7b-hf}"

launch "${LLAMA[@]}" --num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 \
    --num-attention-heads 32 --seq-length 4096 --max-position-embeddings 4096 \
    --micro-batch-size 1 --global-batch-size 1024 --train-iters 500000 \
    --lr 3e-4 --min-lr 3e-5 --lr-warmup-iters 2000 \
    --use-distributed-optimizer --overlap-param-gather "$@"
