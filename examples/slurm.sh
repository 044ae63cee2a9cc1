#!/bin/bash
# Pretrains a 1.3B GPT on Slurm, with one task per GPU and no torchrun:
#
#     sbatch examples/slurm.sh DATA_PREFIX TOKENIZER_MODEL CHECKPOINT_FOLDER [more flags]
#
# Submit it from the repository's root. Submit it again to resume.
#SBATCH --job-name=keel
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit the ranks get SIGTERM, save the same step, and exit.
#SBATCH --signal=TERM@300
set -euo pipefail

if (($# < 3)); then
    echo "usage: sbatch $0 DATA_PREFIX TOKENIZER_MODEL CHECKPOINT_FOLDER [more flags]" >&2
    exit 2
fi

# sbatch's --cpus-per-task does not reach srun in every version of Slurm.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# Ranks, the first host and a port all come from Slurm's variables.
srun --kill-on-bad-exit python pretrain_gpt.py \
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
