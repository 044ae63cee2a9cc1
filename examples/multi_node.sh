#!/bin/bash
# Pretrains a 1.3B GPT with torchrun. Run it on every node, from the repository's root:
#
#     MASTER_ADDR=node-a NNODES=2 NODE_RANK=0 \
#         examples/multi_node.sh DATA_PREFIX TOKENIZER_MODEL CHECKPOINT_FOLDER [more flags]
#
# Each node may have its own copy of the data, at any path. All must see the checkpoint folder.
# If a rank is lost, the job starts again from its last checkpoint, up to three times.
set -euo pipefail

if (($# < 3)); then
    echo "usage: $0 DATA_PREFIX TOKENIZER_MODEL CHECKPOINT_FOLDER [more flags]" >&2
    exit 2
fi

exec torchrun \
    --nnodes "${NNODES:?Set it to the number of nodes.}" \
    --node-rank "${NODE_RANK:?Set it to 0 on the first node, 1 on the second, and so on.}" \
    --master-addr "${MASTER_ADDR:?Set it to the first node.}" \
    --master-port "${MASTER_PORT:-29500}" \
    --nproc-per-node "${GPUS_PER_NODE:-gpu}" \
    --max-restarts 3 \
    pretrain_gpt.py \
    --num-layers 24 --hidden-size 2048 --num-attention-heads 16 \
    --seq-length 2048 --max-position-embeddings 2048 \
    --micro-batch-size 4 --global-batch-size 512 --train-iters 25000 \
    --lr 2e-4 --min-lr 2e-5 --lr-decay-style cosine --lr-warmup-fraction 0.01 \
    --bf16 --use-distributed-optimizer --overlap-grad-reduce \
    --data-path "$1" --split 98,1,1 \
    --tokenizer-type GPTSentencePieceTokenizer --tokenizer-model "$2" \
    --save "$3" --load "$3" --save-interval 1000 --hang-report-dir "$3/hangs" \
    --log-interval 10 --eval-interval 1000 --eval-iters 10 \
    --exit-signal-handler \
    "${@:4}"
