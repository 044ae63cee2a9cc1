"""Activation recomputation."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")

_local = threading.local()


def recomputed(function: Callable[..., T], *args: Any) -> T:
    """Call `function`, and call it again in backward, with the same dropout, to save memory."""
    if not torch.is_grad_enabled():
        return function(*args)

    def marked(*args: Any) -> T:
        outer, _local.inside = inside_recomputed(), True
        try:
            return function(*args)
        finally:
            _local.inside = outer

    return checkpoint(marked, *args, use_reentrant=False)


def inside_recomputed() -> bool:
    return getattr(_local, "inside", False)
