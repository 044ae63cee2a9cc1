"""Calling the kernels that are built on csrc/*/pointwise."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.fused_kernels.ops.launch import dense, launch, partial_sums


def pointwise(
    kernel: str,
    symbol: str,
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    out: Tensor | None,
    *,
    ins: int = 1,
    sums: bool = False,
    seed: Tensor | None = None,
    p: float = 0.0,
) -> Tensor | None:
    """Write formula(x + bias, other) to `out`, where x has `ins` parts side by side.

    With `sums`, the formula's result has the shape of x, and its column sums are returned.
    """
    width = x.shape[-1]
    rows = x.numel() // width
    partials = partial_sums(x, rows, width) if sums else None
    total = x.new_empty(width) if sums else None
    launch(
        kernel,
        symbol,
        [x.contiguous(), dense(bias), dense(other), seed],
        [out, partials, total],
        x.dtype,
        [rows, width // ins, 0 if partials is None else partials.shape[0]],
        [p],
    )
    return total


class Activation(torch.autograd.Function):
    """An activation of x + bias that joins `ins` parts of x into one. Backward recomputes it."""

    @staticmethod
    def forward(ctx: Any, kernel: str, ins: int, x: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty((*x.shape[:-1], x.shape[-1] // ins))
        pointwise(kernel, kernel + "_forward", x, bias, None, out, ins=ins)
        ctx.kernel, ctx.ins = kernel, ins
        ctx.save_for_backward(x, bias)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, bias = ctx.saved_tensors
        grad_x, symbol = x.new_empty(x.shape), ctx.kernel + "_backward"
        sums = bias is not None and ctx.needs_input_grad[3]
        grad_bias = pointwise(ctx.kernel, symbol, x, bias, grad, grad_x, ins=ctx.ins, sums=sums)
        return None, None, grad_x, grad_bias
