"""Megatron-LM's console lines, which benchmark suites parse, and --metrics-file."""

import json
import math
import resource
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from megatron.config.errors import UsageError
from megatron.runtime import console
from megatron.training.callbacks import Callback, Evaluation, Metrics, StepReport
from megatron.training.flops import flops_per_token
from megatron.training.recipe import Setup
from megatron.training.trainer import Trainer

MAIN_LOSS = "lm loss"


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 20))


def scalars(metrics: Metrics) -> dict[str, float]:
    """The metrics that are one number, with the main loss first."""
    names = sorted(metrics, key=lambda name: name != MAIN_LOSS)
    return {name: value for name in names if isinstance(value := metrics[name], float)}


def teraflops(setup: Setup, samples: int, seconds: float) -> float:
    """Per second and rank."""
    model, length = setup.config.model, setup.config.data.seq_length
    vocabulary = model.padded_vocab_size(setup.tokenizer.vocab_size, setup.mesh.tensor.size)
    flops = flops_per_token(model, vocabulary, length) * length * samples
    return flops / (seconds * setup.job.world_size * 1e12)


def memory_bytes(device: torch.device) -> dict[str, int]:
    """The allocator's counters or, on the CPU, the process's resident memory."""
    names = "allocated", "max allocated", "reserved", "max reserved"
    if device.type == "cuda":
        stats = torch.cuda.memory_stats(device)
        keys = (f"{kind}_bytes.all.{when}" for kind in names[::2] for when in ("current", "peak"))
        return {name: stats[key] for name, key in zip(names, keys, strict=True)}
    now = psutil.Process().memory_info().rss
    peak = max(now, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    return dict(zip(names, (now, peak) * 2, strict=True))


class MemoryLine(Callback):
    """Once, after the first update, from the ranks of the first replica."""

    def __init__(self) -> None:
        self._due = True

    def after_step(self, trainer: Trainer, report: StepReport) -> None:
        mesh = trainer.setup.mesh
        if self._due and mesh.replicas.rank == 0:
            sizes = (
                f"{name}: {size / 2**20:.2f}" for name, size in memory_bytes(mesh.device).items()
            )
            console.write(
                f"[Rank {trainer.setup.job.rank}] (after {report.iteration} iterations) "
                f"memory (MB) | {' | '.join(sizes)}"
            )
        self._due = False


class LogLines(Callback):
    """A line gives means over the updates since the last multiple of --log-interval."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._config = setup, setup.config.logging
        self._reports: list[StepReport] = []
        self._path = Path(self._config.metrics_file) if self._config.metrics_file else None
        if self._path:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                _end_last_line(self._path)
            except OSError as error:
                raise UsageError(
                    f"--metrics-file {self._path} cannot be written: {error.strerror}. "
                    "Choose another path."
                ) from None

    def after_step(self, trainer: Trainer, report: StepReport) -> None:
        self._reports.append(report)
        if not report.logged:
            return
        reports, means = self._reports, _means(self._reports)
        seconds, samples = sum(r.seconds for r in reports), sum(r.batch_size for r in reports)
        console.write(self._line(report, means, seconds, samples))
        self._append(
            {
                "iteration": report.iteration,
                "loss": means.pop(MAIN_LOSS, None),
                "grad_norm": report.grad_norm,
                "lr": report.lr,
                "consumed_samples": report.consumed_samples,
                "step_seconds": seconds / len(reports),
                "tokens_per_second": samples * self._setup.config.data.seq_length / seconds,
                "loss_scale": report.loss_scale,
                "skipped": sum(r.grad_norm is None for r in reports),
                "metrics": means,
            }
        )
        if report.iteration % self._config.log_interval == 0:
            self._reports = []

    def _line(self, last: StepReport, means: Metrics, seconds: float, samples: int) -> str:
        reports, schedule = self._reports, self._setup.config.batches
        throughput = (
            teraflops(self._setup, samples, seconds) if self._config.log_throughput else None
        )
        fields = [
            ("consumed samples", last.consumed_samples, "12d"),
            ("elapsed time per iteration (ms)", 1000 * seconds / len(reports), ".1f"),
            ("throughput per GPU (TFLOP/s/GPU)", throughput, ".1f"),
            ("learning rate", last.lr, ".6E"),
            ("global batch size", last.batch_size, "5d"),
            *((name, value, ".6E") for name, value in scalars(means).items()),
            ("loss scale", last.loss_scale, ".1f"),
            ("grad norm", last.grad_norm, ".3f"),
            ("num zeros", last.num_zeros, ".1f"),
            ("params norm", last.params_norm, ".3f"),
            ("number of skipped iterations", sum(r.grad_norm is None for r in reports), "3d"),
            ("number of nan iterations", sum(not r.finite_loss for r in reports), "3d"),
        ]
        return (
            f" [{datetime.now():%Y-%m-%d %H:%M:%S.%f}]"
            f" iteration {last.iteration:8d}/{schedule.train_iters:8d} |"
        ) + "".join(f" {name}: {x:{spec}} |" for name, x, spec in fields if x is not None)

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        where = f" on {evaluation.part} set" if evaluation.final else ""
        line = f" validation loss at iteration {evaluation.iteration}{where} | " + "".join(
            f"{name} value: {value:.6E} | {name} PPL: {perplexity(value):.6E} | "
            for name, value in scalars(evaluation.metrics).items()
        )
        rule = "-" * (len(line) + 1)
        console.write(f"{rule}\n{line}\n{rule}")
        others = dict(evaluation.metrics)
        self._append(
            {
                "iteration": evaluation.iteration,
                f"{evaluation.part}_loss": others.pop(MAIN_LOSS, None),
                "consumed_samples": evaluation.consumed_samples,
                "metrics": others,
            }
        )

    def _append(self, record: dict[str, Any]) -> None:
        if self._path:
            # JSON has no NaN, so such a value is written as null.
            strict = json.loads(json.dumps(record), parse_constant=lambda _: None)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(strict) + "\n")


def _means(reports: list[StepReport]) -> Metrics:
    """Over the updates that were not skipped."""
    values = defaultdict(list)
    for report in reports:
        if report.grad_norm is not None:
            for name, value in report.metrics.items():
                values[name].append(value)
    return {name: np.mean(series, axis=0).tolist() for name, series in values.items()}


def _end_last_line(path: Path) -> None:
    """A killed job may have left half a line, which must not spoil the next one."""
    with path.open("ab+") as file:
        if file.seekable() and file.tell():
            file.seek(-1, 2)
            if file.read(1) != b"\n":
                file.write(b"\n")
