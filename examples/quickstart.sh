#!/usr/bin/env bash
# From text to a trained model and a sample of its writing. Arguments go to pretrain_gpt.py.
# Results are in $RUN, by default runs/quickstart. The corpus is reused, and training starts afresh.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environment.sh
use_environment ""
RUN=${RUN:-runs/quickstart}
mkdir -p "$RUN"
TOKENIZER=(--tokenizer-type SentencePieceTokenizer --tokenizer-model "$RUN/tokenizer.model")
DATA=$RUN/python_text_document

if [ ! -e "$DATA.idx" ]; then
    echo "== Text, tokenizer and dataset"
    python examples/python_corpus.py write "$RUN/corpus.jsonl"
    megatron train-tokenizer --input "$RUN/corpus.jsonl" --vocab-size 2048 \
        --output "$RUN/tokenizer.model"
    python tools/preprocess_data.py --input "$RUN/corpus.jsonl" --output-prefix "$RUN/python" \
        "${TOKENIZER[@]}" --append-eod --workers 2
fi

OUT=$(mktemp -d "$RUN/$(date +%Y%m%d-%H%M%S)-XXX")
echo "== Training, into $OUT"
torchrun --standalone --nproc-per-node "${RANKS:-1}" pretrain_gpt.py \
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 --swiglu --normalization RMSNorm \
    --position-embedding-type rope --disable-bias-linear \
    --seq-length 128 --max-position-embeddings 128 --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 8 --global-batch-size 16 --train-iters 700 \
    --lr 4e-3 --min-lr 2e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05 --adam-beta2 0.95 \
    --data-path "$DATA" --split 95,5,0 "${TOKENIZER[@]}" --num-workers 0 \
    --log-interval 20 --eval-interval 100 --eval-iters 10 \
    --save "$OUT/checkpoints" --metrics-file "$OUT/metrics.jsonl" "$@"

echo "== A sample"
megatron generate --load "$OUT/checkpoints" --prompt "def read(self, " --temperature 0.7 --top-k 40
echo "=="
python examples/python_corpus.py judge "$DATA" "$OUT/metrics.jsonl"
