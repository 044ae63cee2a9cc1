"""The loader's tokens per second from a .bin file, beside the most that one H100 could consume.

    python benchmarks/step_loader.py [-- --data-path PREFIX TOKENIZER_FLAGS]

Without flags it writes a dataset of this Python's library sources, one token for each byte.
"""

import argparse
import contextlib
import itertools
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from step_report import save, table
from step_workloads import DEFAULTS, WORKLOADS, Workload

from megatron.config import parse_config
from megatron.data import IndexedDatasetBuilder, build_datasets, build_loader
from megatron.tokenizer import build_tokenizer

H100_PEAK = 989e12  # dense bf16 FLOP/s, from the datasheet
SETTINGS = ["--num-workers 2", "--num-workers 0", "--num-workers 2 --no-mmap-bin-files"]
SETTINGS += ["--num-workers 2 --reset-position-ids --reset-attention-mask --eod-mask-loss"]


def write_corpus(prefix: str, eod: int) -> None:
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if "site-packages" not in path.parts:
            builder.add_item(np.append(np.frombuffer(path.read_bytes(), np.uint8), eod))
            builder.end_document()
    builder.finalize(f"{prefix}.idx")


def rates(work: Workload, flags: list[str], steps: int) -> dict[str, float]:
    """By the clock, and by the CPU time of the process that would also launch the GPU's work."""
    length = ["--train-iters", str(steps + 1), "--eval-iters", "0", "--split", "100,0,0"]
    config = parse_config([*work.flags("cpu"), *length, *flags], 1)
    with contextlib.redirect_stdout(sys.stderr):
        dataset, *_ = build_datasets(
            config.data, build_tokenizer(config.tokenizer), config.sample_counts, 1
        )
    loader = build_loader(
        dataset,
        config.data,
        consumed=0,
        micro_batch_size=work.micro_batch,
        data_rank=0,
        data_size=1,
        pin_memory=torch.cuda.is_available(),
    )

    def read(steps: int) -> int:
        return sum(
            x["tokens"].numel() for x in itertools.islice(loader, steps * work.micro_batches)
        )

    with contextlib.closing(loader):
        read(1)
        clock, cpu = time.perf_counter(), time.process_time()
        tokens = read(steps)
        return {
            "tokens_per_second": tokens / (time.perf_counter() - clock),
            "tokens_per_cpu_second": tokens / (time.process_time() - cpu),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=50, help="global batches to read")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("data_flags", nargs="*")
    options = parser.parse_args()
    name = min(DEFAULTS["cuda"], key=lambda name: WORKLOADS[name].flops_per_token)
    work, results = WORKLOADS[name], {}
    need = H100_PEAK / work.flops_per_token
    with tempfile.TemporaryDirectory() as folder:
        if not options.data_flags:
            write_corpus(f"{folder}/corpus", work.vocabulary - 1)
        data = [
            *(options.data_flags or ["--data-path", f"{folder}/corpus"]),
            "--data-cache-path",
            folder,
        ]
        for setting in SETTINGS:
            results[setting] = rates(work, [*data, *setting.split()], options.steps)
    save({"version": 1, "needed_tokens_per_second": need, "settings": results}, options.json)
    rows = [
        [f"`{setting}`", f"{clock:,.0f}", f"{clock / need:.1f}", f"{need / cpu:.1%}"]
        for setting, result in results.items()
        for clock, cpu in [result.values()]
    ]
    print(f"At an H100's peak rate, {name} would need {need:,.0f} tokens/s.")
    print(
        table(["loader", "tokens/s", "times that need", "of the rank's core, at that need"], rows)
    )


if __name__ == "__main__":
    main()
