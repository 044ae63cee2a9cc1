"""How long training pauses for a save, blocking and asynchronous, and whether memory grows.

    python benchmarks/checkpoint_save.py [--millions 124] [--saves 6] [--folder DIR] [--device cuda]

The state is that of a bf16 run with Adam: 14 bytes for each parameter, on one rank. The target is
a pause under 10% of a blocking save's. Times are medians, without the first save.
"""

import argparse
import statistics
import tempfile
import time

import psutil
import torch

from megatron.checkpoint import Saver, TrainingState, load_state
from megatron.config import parse_config
from megatron.parallel.shards import Shard
from megatron.runtime.job import Job

# Checkpoints record a model's flags, but do not need the tensors to be that model's.
FLAGS = """--num-layers 1 --hidden-size 8 --num-attention-heads 1 --max-position-embeddings 8
    --seq-length 8 --micro-batch-size 1 --train-iters 1 --lr 1 --mock-data
    --tokenizer-type NullTokenizer --vocab-size 8 --keep-last-checkpoints 1"""


def state_of(millions, device):
    state = TrainingState(optimizer_scalars={"kind": "adam"})
    for key in (f"matrix{number}" for number in range(millions // 2)):
        matrix = torch.rand(1000, 2000, device=device)
        state.weights.append(Shard.whole(key, matrix.bfloat16()))
        for kind in ("fp32_param", "exp_avg", "exp_avg_sq"):
            state.optimizer.append(Shard.whole(f"optimizer.state.{kind}.{key}", matrix.clone()))
    return state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=124, help="of parameters")
    parser.add_argument("--saves", type=int, default=6)
    parser.add_argument("--folder", help="on the file system to measure")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    job = Job(torch.device(options.device))
    torch.set_num_threads(1)  # as under torchrun
    state, pauses, busy, sizes = state_of(options.millions, job.device), {}, {}, {}
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        argv = [*FLAGS.split(), "--save", root, "--load", root]
        for mode, flags in (("blocking", []), ("async", ["--async-save"])):
            pauses[mode], busy[mode], sizes[mode] = [], [], []
            with Saver(parse_config(argv + flags), job) as saver:
                for _ in range(options.saves):
                    state.iteration += 1
                    started, cpu = time.perf_counter(), time.process_time()
                    saver.save(state)
                    busy[mode].append(time.process_time() - cpu)
                    pauses[mode].append(time.perf_counter() - started)
                    saver.wait()  # as the steps until the next save would
                    sizes[mode].append(psutil.Process().memory_info().rss / 1e6)
        started = time.perf_counter()
        load_state(parse_config(argv), job, state)
        loading = time.perf_counter() - started

    usual = {mode: statistics.median(seconds[1:]) for mode, seconds in pauses.items()}
    print(f"\n{14 * options.millions} MB of state, {options.saves} saves of each kind")
    for mode in pauses:
        print(
            f"{mode:>9}: first pause {pauses[mode][0]:.2f} s, then {usual[mode]:.3f} s "
            f"({statistics.median(busy[mode][1:]):.3f} CPU s); "
            f"resident {sizes[mode][0]:.0f} MB after the first, {sizes[mode][-1]:.0f} at the end"
        )
    print(f"async pause: {usual['async'] / usual['blocking']:.1%} of a blocking save")
    print(f"loading, from the page cache: {loading:.2f} s")


if __name__ == "__main__":
    main()
