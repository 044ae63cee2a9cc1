"""The time to plan a trillion parameters on 8,192 ranks, from a fresh interpreter.

python benchmarks/planner.py
"""

import os
import subprocess
import sys
import time

DENSE = """--num-layers 128 --hidden-size 25600 --num-attention-heads 160 --seq-length 2048
    --global-batch-size 4096 --bf16"""
SPARSE = """--num-layers 64 --hidden-size 7168 --num-attention-heads 64 --seq-length 4096 --swiglu
    --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --position-embedding-type rope
    --num-experts 384 --moe-ffn-hidden-size 2048 --moe-router-topk 8 --disable-bias-linear
    --global-batch-size 16384 --bf16"""
JOB = """--tensor-model-parallel-size 8 --pipeline-model-parallel-size 64 --sequence-parallel
    --use-distributed-optimizer --micro-batch-size 1 --max-position-embeddings 2048 --lr 1e-4
    --train-iters 100000 --mock-data --dry-run --dry-run-world-size 8192"""
COMMANDS = {
    "importing torch alone": ["-c", "import torch"],
    "--dry-run, dense": f"-m megatron pretrain {DENSE} {JOB}".split(),
    "megatron plan, dense": f"-m megatron plan --gpus 8192 {DENSE}".split(),
    "megatron plan, 384 experts": f"-m megatron plan --gpus 8192 {SPARSE}".split(),
}


def main():
    for name, arguments in COMMANDS.items():
        began, before = time.monotonic(), sum(os.times()[2:4])
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, timeout=600
        )
        if done.returncode:
            sys.exit(done.stderr)
        wall, cpu = time.monotonic() - began, sum(os.times()[2:4]) - before
        first = done.stdout.partition("\n")[0]
        print(f"{name:28}{wall:6.1f} s{cpu:6.1f} CPU s   {first}", flush=True)


if __name__ == "__main__":
    main()
