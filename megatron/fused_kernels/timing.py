"""Timing a kernel against its twin."""

import contextlib
import statistics
import time
from collections.abc import Callable

import torch

from megatron.fused_kernels.registry import twins_only

_ROUNDS = 5
_ROUND_SECONDS = 0.05


def against_twin(run: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Median seconds per call with the loaded provider, and with the twin.

    The two take turns, so that a machine that gets busier or hotter slows both.
    """
    samples: tuple[list[float], list[float]] = ([], [])
    for _ in range(1 + _ROUNDS):
        for times in samples:
            with twins_only() if times is samples[1] else contextlib.nullcontext():
                calls = max(1, round(_ROUND_SECONDS / times[-1])) if times else 1
                times.append(_seconds(run, calls, device))
    return statistics.median(samples[0][1:]), statistics.median(samples[1][1:])


def _seconds(run: Callable[[], object], calls: int, device: torch.device) -> float:
    finish = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    finish()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    finish()
    return (time.perf_counter() - start) / calls
