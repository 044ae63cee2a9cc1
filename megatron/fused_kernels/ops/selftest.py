"""The parts that the ops' start-up checks and benchmarks share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.fused_kernels.registry import twins_only

# Relative to a tensor's largest element.
_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def cases(device: torch.device) -> list[tuple[torch.dtype, int]]:
    """Each element type, at a width made of whole vectors and at a ragged one."""
    dtypes = [dtype for dtype in _TOLERANCES if device.type == "cuda" or dtype != torch.float16]
    return [(dtype, width) for dtype in dtypes for width in (1056, 77)]


def inputs(device: torch.device, dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def _with_gradients(op: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    outputs = op(*tensors)
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    if not outputs[0].requires_grad:
        return outputs
    # A scalar, because passing gradients to autograd makes it import torch's symbolic shapes.
    loss = torch.zeros((), device=outputs[0].device)
    generator = torch.Generator().manual_seed(0)
    for out in outputs:
        weights = torch.randint(-8, 9, out.shape, generator=generator) / 8  # exact in 16 bits
        loss = loss + (out * weights.to(out.device)).sum()
    return [*outputs, *torch.autograd.grad(loss, tensors)]


def agree(op: Callable[..., Any], tensors: Sequence[Tensor]) -> None:
    """Raise unless `op(*tensors)` and its gradients are what the twin gives in fp32."""
    ours = _with_gradients(op, tensors)
    with twins_only():
        theirs = _with_gradients(op, [x.float() if x.is_floating_point() else x for x in tensors])
    for index, (mine, expected) in enumerate(zip(ours, theirs, strict=True)):
        error = (mine.float() - expected.float()).abs().max().item()
        if not error <= _TOLERANCES[mine.dtype] * expected.abs().max().item():
            raise AssertionError(f"result {index}, {mine.dtype} {[*mine.shape]}, is off by {error}")


def drops_a_quarter(op: Callable[[Tensor], Tensor], device: torch.device) -> None:
    """Raise unless `op` is dropout with p = 0.25, and its backward has forward's mask."""
    ones = torch.ones(64, 256, device=device, requires_grad=True)
    out = op(ones)
    (grad,) = torch.autograd.grad(out.sum(), ones)
    if not torch.equal(out, grad):
        raise AssertionError("backward has another dropout mask than forward")
    if not abs((out == 0).float().mean() - 0.25) < 0.03:
        raise AssertionError("dropout does not drop at its rate")


def bench_size(device: torch.device) -> tuple[torch.dtype, int, int]:
    """The element type, tokens and hidden size of a realistic micro-batch."""
    return (torch.bfloat16, 16384, 2048) if device.type == "cuda" else (torch.float32, 2048, 512)


def forward_and_backward(op: Callable[..., Any], tensors: Sequence[Tensor]) -> Callable[[], object]:
    outputs = op(*tensors)
    grads = [
        torch.randn_like(out) for out in (outputs if isinstance(outputs, tuple) else [outputs])
    ]
    return lambda: torch.autograd.grad(op(*tensors), tensors, grads)
