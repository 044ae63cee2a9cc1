"""The end of a branch: residual + dropout(x + bias)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.fused_kernels.ops import selftest
from megatron.fused_kernels.ops.launch import draw_seed, fits, sources, takes
from megatron.fused_kernels.ops.pointwise import pointwise
from megatron.fused_kernels.registry import Kernel, register

_NAME = "bias_dropout_add"


def bias_dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor | None, p: float) -> Tensor:
    """x and residual are [..., h], and bias is [h]. Pass p = 0 outside training."""
    if (
        (p or bias is not None)
        and takes(_NAME, x)
        and fits(bias, x, x.shape[-1:])
        and fits(residual, x, x.shape)
    ):
        return _BiasDropoutAdd.apply(x, bias, residual, draw_seed(p, x.device), p)
    x = x if bias is None else x + bias
    x = F.dropout(x, p) if p else x
    return x if residual is None else residual + x


class _BiasDropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        seed: Tensor | None,
        p: float,
    ) -> Tensor:
        out = x.new_empty(x.shape)
        pointwise(_NAME, _NAME, x, bias, residual, out, seed=seed, p=p)
        ctx.p, ctx.has_bias, ctx.has_residual = p, bias is not None, residual is not None
        ctx.save_for_backward(seed)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (seed,) = ctx.saved_tensors
        dropped = None if seed is None else grad.new_empty(grad.shape)
        grad_bias = pointwise(
            _NAME, _NAME, grad, None, None, dropped, sums=ctx.has_bias, seed=seed, p=ctx.p
        )
        grad_x = grad if dropped is None else dropped
        return grad_x, grad_bias, grad if ctx.has_residual else None, None, None


def _check(device: torch.device) -> None:
    for dtype, width in selftest.cases(device):
        tensors = selftest.inputs(device, dtype, (67, width), (width,), (67, width))
        selftest.agree(partial(bias_dropout_add, p=0.0), tensors)
    selftest.drops_a_quarter(lambda x: bias_dropout_add(x, None, None, 0.25), device)


def _bench(device: torch.device) -> Callable[[], object]:
    dtype, t, h = selftest.bench_size(device)
    tensors = selftest.inputs(device, dtype, (t, h), (h,), (t, h))
    return selftest.forward_and_backward(partial(bias_dropout_add, p=0.1), tensors)


register(Kernel(_NAME, sources(_NAME), _check, _bench))
