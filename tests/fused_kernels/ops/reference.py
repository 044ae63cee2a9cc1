"""Comparing an op with its formula, written out in float64."""

import pytest
import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "bf16", "fp16"])
LAYOUTS = ["dense", "strided", "misaligned"]
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def close(actual, expected, slack=1):
    """Within two roundings of the largest expected element."""
    assert actual.shape == expected.shape
    bound = slack * TOLERANCE[actual.dtype] * max(expected.abs().max().item(), 0.1)
    error = (actual.double() - expected).abs().max().item()
    assert error <= bound, f"{actual.dtype} {list(actual.shape)}: off by {error}, over {bound}"


def matches(on, op, formula, *tensors, slack=1):
    """Outputs and all gradients agree. Arguments may be None."""
    earlier_calls = len(on.calls)
    wide = [None if x is None else x.detach().double().requires_grad_() for x in tensors]
    ours, theirs = op(*tensors), formula(*wide)
    if len(on.calls) == earlier_calls:  # a twin rounds after every step
        slack *= 6
    if isinstance(ours, torch.Tensor):
        ours, theirs = [ours], [theirs]
    grads = [on.random(*out.shape, dtype=out.dtype, layout="strided", grad=False) for out in ours]
    our_grads = torch.autograd.grad(ours, [x for x in tensors if x is not None], grads)
    their_grads = torch.autograd.grad(
        theirs, [x for x in wide if x is not None], [grad.double() for grad in grads]
    )
    for actual, expected in zip([*ours, *our_grads], [*theirs, *their_grads], strict=True):
        close(actual, expected, slack)


def softmax(scores, hidden):
    weights = torch.where(hidden, 0, (scores - scores.detach().amax(-1, keepdim=True)).exp())
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-100)


def norm(x, weight, bias, rms):
    centred = x if rms else x - x.mean(-1, keepdim=True)
    out = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight
    return out if bias is None else out + bias
