#!/usr/bin/env bash
# GPT-2 124M on 10 billion tokens. launch.sh lists the variables.
set -euo pipefail
source "$(dirname "$0")/launch.sh"
: "${NODES:=1}" "${GPUS:=1}" "${TOKENIZER:=openai-community/gpt2}"

launch --num-layers 12 --hidden-size 768 --num-attention-heads 12 \
    --seq-length 1024 --max-position-embeddings 1024 --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 32 --global-batch-size 512 --train-iters 19000 \
    --lr 6e-4 --min-lr 6e-5 --lr-warmup-iters 700 "$@"
