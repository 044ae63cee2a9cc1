import math

import pytest
import torch

from megatron.fused_kernels import ops
from tests.fused_kernels.ops.reference import LAYOUTS, each_dtype, matches

# One element; ragged; one row; more rows than blocks at once; more columns than a tile.
SHAPES = [(1, 1, 1), (5, 3, 13), (1, 1, 64), (131, 2, 8), (3, 7, 520), (9, 1, 301)]


def plus(x, bias):
    return x if bias is None else x + bias


def gelu(x, bias):
    x = plus(x, bias)
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def swiglu(x, bias):
    gate, up = plus(x, bias).chunk(2, -1)
    return gate / (1 + torch.exp(-gate)) * up


@each_dtype
@pytest.mark.parametrize(
    "name, formula, parts", [("bias_gelu", gelu, 1), ("swiglu", swiglu, 2)], ids=["gelu", "swiglu"]
)
def test_activations(on, dtype, name, formula, parts):
    for s, b, f in SHAPES:
        for layout in LAYOUTS:
            x = on.random(s, b, parts * f, dtype=dtype, layout=layout)
            bias = on.random(parts * f, dtype=dtype, layout=layout)
            matches(on, getattr(ops, name), formula, x, bias)
        matches(on, getattr(ops, name), formula, x, None)
    on.ran(f"{name}_backward", dtype)


def test_activations_far_from_zero(on):
    x = torch.tensor([-3e4, -200, -88, -12, 0, 12, 88, 200, 3e4], device=on.device)
    for value in x:
        matches(on, ops.bias_gelu, gelu, value[None].requires_grad_(), None)
        gate = torch.stack((value.clamp(min=-200), torch.ones_like(value)))
        matches(on, ops.swiglu, swiglu, gate.requires_grad_(), None)


@each_dtype
def test_bias_dropout_add_without_dropout(on, dtype):
    def op(x, bias, residual):
        return ops.bias_dropout_add(x, bias, residual, 0.0)

    for shape in SHAPES:
        for layout in LAYOUTS:
            x, residual = (on.random(*shape, dtype=dtype, layout=layout) for _ in range(2))
            bias = on.random(shape[-1], dtype=dtype, layout=layout)
            for rest in ((bias, residual), (None, residual), (bias, None)):
                matches(on, op, lambda x, bias, residual: plus(plus(x, bias), residual), x, *rest)
    on.ran("bias_dropout_add", dtype)


def test_what_a_kernel_cannot_take_goes_to_the_twin(on_kernel):
    on = on_kernel
    x, bias = on.random(4, 2, 8, dtype=torch.bfloat16), on.random(8, dtype=torch.bfloat16)
    wide_residual, per_sample = on.random(4, 2, 8), on.random(2, 8, dtype=torch.bfloat16)
    assert torch.equal(ops.bias_dropout_add(x, bias, wide_residual, 0), x + bias + wide_residual)
    assert torch.equal(ops.bias_dropout_add(x, per_sample, x, 0), x + (x + per_sample))
    assert ops.bias_gelu(x.double(), bias.double()).dtype == torch.float64
    assert ops.swiglu(x[:0], bias).shape == (0, 2, 4)
    assert ops.norm(wide_residual, bias, None, 1e-5, rms=True).dtype == torch.bfloat16
    assert on.calls == []


def test_nan_is_not_lost(on):
    x = on.random(2, 32, grad=False)
    x[1, 3] = torch.nan
    ones, targets = torch.ones(32, device=on.device), torch.zeros(2, device=on.device).long()
    for dtype in (torch.float32, torch.bfloat16):
        x, ones = x.to(dtype), ones.to(dtype)
        for out in (
            ops.bias_gelu(x, None),
            ops.swiglu(x, None),
            ops.bias_dropout_add(x, ones, x, 0.5),
            ops.norm(x, ones, None, 1e-5, rms=True),
            ops.masked_softmax(x[None, None], 1.0)[0, 0],
            ops.cross_entropy_statistics(x, targets, 0, 32)[0],
        ):
            assert out[0].isfinite().all() and out[1].isnan().any()


def test_a_second_derivative_is_refused_not_wrong(on_kernel):
    x = on_kernel.random(4, 8)
    (grad,) = torch.autograd.grad(ops.bias_gelu(x, None).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


def test_swiglu_needs_an_even_width(on):
    with pytest.raises(ValueError, match="7 wide"):
        ops.swiglu(on.random(2, 7), None)
