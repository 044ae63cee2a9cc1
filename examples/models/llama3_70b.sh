#!/usr/bin/env bash
# Llama 3 70B on 64 GPUs of 80 GB. launch.sh lists the variables.
set -euo pipefail
source "$(dirname "$0")/launch.sh"
: "${NODES:=8}" "${GPUS:=8}" "${TOKENIZER:=meta-llama/Meta-Llama-3-70B}"

launch "${LLAMA[@]}" --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 \
    --num-attention-heads 64 --group-query-attention --num-query-groups 8 --rotary-base 500000 \
    --seq-length 8192 --max-position-embeddings 8192 --reset-attention-mask --init-method-std 0.008 \
    --micro-batch-size 1 --global-batch-size 512 --train-iters 500000 \
    --lr 1.5e-4 --min-lr 1.5e-5 --lr-warmup-iters 2000 \
    --tensor-model-parallel-size 8 --sequence-parallel --tp-comm-overlap \
    --pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 4 \
    --use-distributed-optimizer --overlap-param-gather "$@"
