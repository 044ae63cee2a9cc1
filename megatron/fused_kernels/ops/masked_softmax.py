"""Scaled, masked softmax, and the dropout that follows it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.fused_kernels.ops import selftest
from megatron.fused_kernels.ops.launch import dense, draw_seed, fits, launch, sources, takes
from megatron.fused_kernels.registry import Kernel, register, try_apex

_NAME = "masked_softmax"


def masked_softmax(
    scores: Tensor,
    scale: float,
    mask: Tensor | None = None,
    causal: bool = False,
    *,
    first_visible: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Softmax of scale x scores [b, n, sq, sk] over the visible keys, computed in fp32.

    A key is hidden if `mask`, which broadcasts to the scores, is True there; if `causal` and it
    comes after the query, the queries being the last sq positions; or if it comes before the
    query's `first_visible` [b or 1, sq]. A query that sees no key gets zeros.
    """
    if scores.dim() != 4:
        raise ValueError(f"masked_softmax needs scores [b, n, sq, sk], not {[*scores.shape]}.")
    if mask is not None and mask.dtype != torch.bool:
        raise ValueError(f"The mask must be bool, True where a key is hidden, not {mask.dtype}.")
    b, _, sq, sk = scores.shape
    if (
        takes(_NAME, scores)
        and (mask is None or (mask.shape[-1:] == (sk,) and mask.device == scores.device))
        and any(fits(first_visible, scores, (samples, sq), torch.int64) for samples in (b, 1))
    ):
        seed = draw_seed(dropout, scores.device)
        return _MaskedSoftmax.apply(
            scores, mask, dense(first_visible), seed, scale, causal, dropout
        )
    probs = try_apex(_NAME, scores, scale, mask, causal) if first_visible is None else None
    if probs is None:
        probs = _twin(scores, scale, mask, causal, first_visible)
    return F.dropout(probs, dropout) if dropout else probs


def _twin(
    scores: Tensor, scale: float, mask: Tensor | None, causal: bool, first_visible: Tensor | None
) -> Tensor:
    sq, sk = scores.shape[-2:]
    keys = torch.arange(sk, device=scores.device)
    hidden = keys < 0 if mask is None else mask
    if causal:
        hidden = hidden | (keys > torch.arange(sk - sq, sk, device=scores.device)[:, None])
    if first_visible is not None:
        hidden = hidden | (keys < first_visible[:, None, :, None])
    scaled = scores.to(torch.promote_types(scores.dtype, torch.float32)) * scale
    probs = scaled.masked_fill_(hidden, torch.finfo(scaled.dtype).min).softmax(-1)
    if mask is not None or first_visible is not None or sq > sk:  # a whole row may be hidden
        probs = probs.masked_fill(hidden, 0)
    return probs.to(scores.dtype)


def _sizes(scores: Tensor, causal: bool, first_visible: Tensor | None) -> list[int]:
    b, n, sq, sk = scores.shape
    shared = first_visible is None or first_visible.shape[0] == 1
    return [b * n * sq, n, sq, sk, causal, 0 if shared else sq]


class _MaskedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        mask: Tensor | None,
        first_visible: Tensor | None,
        seed: Tensor | None,
        scale: float,
        causal: bool,
        p: float,
    ) -> Tensor:
        probs = scores.new_empty(scores.shape)
        dropped = None if seed is None else scores.new_empty(scores.shape)
        strides: tuple[int, ...] = (0, 0, 0)
        if mask is not None:
            mask = mask.contiguous()
            strides = mask.expand(scores.shape).stride()[:3]
        launch(
            _NAME,
            "masked_softmax_forward",
            [scores.contiguous(), first_visible, seed, mask],
            [probs, dropped],
            scores.dtype,
            [*_sizes(scores, causal, first_visible), *strides],
            [scale, p],
        )
        ctx.scale, ctx.causal, ctx.p = scale, causal, p
        ctx.save_for_backward(probs, first_visible, seed)
        return probs if dropped is None else dropped

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        probs, first_visible, seed = ctx.saved_tensors
        out = probs.new_empty(probs.shape)
        launch(
            _NAME,
            "masked_softmax_backward",
            [grad.contiguous(), probs, first_visible, seed],
            [out],
            probs.dtype,
            _sizes(probs, ctx.causal, first_visible),
            [ctx.scale, ctx.p],
        )
        return out, None, None, None, None, None, None


def _check(device: torch.device) -> None:
    causal = partial(masked_softmax, scale=0.7, causal=True)
    for dtype, sk in selftest.cases(device):
        selftest.agree(causal, selftest.inputs(device, dtype, (2, 2, 32, 32)))
        mask = torch.rand(2, 1, 8, sk, device=device) < 0.3
        first = torch.randint(sk // 2, (2, 8), device=device)
        scores = selftest.inputs(device, dtype, (2, 4, 8, sk))
        selftest.agree(partial(masked_softmax, scale=0.7, mask=mask), scores)
        selftest.agree(partial(causal, first_visible=first), scores)

    # Of equal scores, the gradient of the sum is above zero exactly where a key was kept.
    equal = torch.zeros(1, 1, 64, 256, device=device, requires_grad=True)
    probs = masked_softmax(equal, 1.0, dropout=0.25)
    (grad,) = torch.autograd.grad(probs.sum(), equal)
    if not (torch.equal(probs > 0, grad > 0) and abs((probs == 0).float().mean() - 0.25) < 0.03):
        raise AssertionError("its dropout has the wrong rate, or another mask in backward")


def _bench(device: torch.device) -> Callable[[], object]:
    dtype, t, h = selftest.bench_size(device)
    s = h // 2
    op = partial(masked_softmax, scale=0.125, causal=True, dropout=0.1)
    return selftest.forward_and_backward(op, selftest.inputs(device, dtype, (t // s, 8, s, s)))


register(Kernel(_NAME, sources(_NAME), _check, _bench))
