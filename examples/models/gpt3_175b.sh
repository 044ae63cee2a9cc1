#!/usr/bin/env bash
# GPT-3 175B on 1,024 GPUs of 80 GB. launch.sh lists the variables.
set -euo pipefail
source "$(dirname "$0")/launch.sh"
: "${NODES:=128}" "${GPUS:=8}" "${TOKENIZER:=openai-community/gpt2}"

launch --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --init-method-std 0.006 \
    --seq-length 2048 --max-position-embeddings 2048 \
    --micro-batch-size 1 --global-batch-size 1536 --rampup-batch-size 16 16 5859375 \
    --train-samples 146484375 --lr-decay-samples 126953125 --lr-warmup-samples 183105 \
    --lr 6e-5 --min-lr 6e-6 \
    --tensor-model-parallel-size 8 --sequence-parallel --tp-comm-overlap \
    --pipeline-model-parallel-size 8 --num-layers-per-virtual-pipeline-stage 2 \
    --use-distributed-optimizer --overlap-param-gather "$@"
