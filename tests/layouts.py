"""Compares jobs under parallel layouts with the same job in one process."""

import functools
import re

import pytest

from tests import jobs
from tests.ranks import run_ranks

_SHORT = {
    "tp": "--tensor-model-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "cp": "--context-parallel-size",
    "ep": "--expert-model-parallel-size",
    "etp": "--expert-tensor-parallel-size",
    "vp": "--num-virtual-stages-per-pipeline-rank",
    "sp": "--sequence-parallel",
    "overlap": "--sequence-parallel --tp-comm-overlap",
    "zb": "--pipeline-schedule zero-bubble",
    "zero": "--use-distributed-optimizer",
    "prefetch": "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
    "fsdp": "--use-torch-fsdp2",
    "offload": "--optimizer-cpu-offload",
    "full": "--recompute-granularity full",
    "selective": "--recompute-granularity selective --recompute-modules core_attn mlp moe",
}


def spelled(layout):
    """`tp2 sp --flag 1` as flags. Buckets are small, so that each job has several."""
    words = ["--ddp-bucket-size 5000"]
    for word in layout.split():
        match = re.fullmatch(r"([a-z]+)(\d*)", word)
        words.append(f"{_SHORT[match[1]]} {match[2]}" if match and match[1] in _SHORT else word)
    return " ".join(words)


@functools.cache
def one_process(model):
    return jobs.run(jobs.flags(model))


def run_layouts(world, cases, **options):
    """One launch for all `(model flags, layout)` cases. Gives each case's records by rank."""
    commands = [jobs.flags(model, spelled(layout)) for model, layout in cases]
    by_rank = run_ranks(world, jobs.run_each, commands, timeout=570, **options)
    return dict(zip(cases, zip(*by_rank, strict=True), strict=True))


def assert_matches(records, expected, tolerance, what=""):
    """Equal initial weights, and gradients, norms, losses and validation within `tolerance`."""
    jobs.assert_close(jobs.whole(records, "initial"), jobs.whole([expected], "initial"), 0, what)
    gradients = jobs.whole(records, "gradients")
    jobs.assert_close(gradients, jobs.whole([expected], "gradients"), tolerance, what)
    for record in records:
        assert record.grad_norms == pytest.approx(expected.grad_norms, rel=tolerance), what
        ours, theirs = ([*r.reports, *r.evaluations] for r in (record, expected))
        for seen, wanted in zip(ours, theirs, strict=True):
            assert seen.metrics.keys() == wanted.metrics.keys(), what
            for name, value in wanted.metrics.items():
                assert seen.metrics[name] == pytest.approx(value, rel=tolerance), f"{what} {name}"
    jobs.whole(records, "weights")  # copies are still identical
