#!/usr/bin/env bash
# Mixtral 8x7B on 64 GPUs of 80 GB. launch.sh lists the variables.
set -euo pipefail
source "$(dirname "$0")/launch.sh"
: "${NODES:=8}" "${GPUS:=8}" "${TOKENIZER:=mistralai/Mixtral-8x7B-v0.1}"

launch "${LLAMA[@]}" --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 \
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 --rotary-base 1000000 \
    --num-experts 8 --moe-router-topk 2 --moe-aux-loss-coeff 1e-2 \
    --seq-length 4096 --max-position-embeddings 32768 --init-method-std 0.01 \
    --micro-batch-size 1 --global-batch-size 512 --train-iters 500000 \
    --lr 1e-4 --min-lr 1e-5 --lr-warmup-iters 500 \
    --expert-model-parallel-size 8 --pipeline-model-parallel-size 4 \
    --use-distributed-optimizer --overlap-param-gather "$@"
