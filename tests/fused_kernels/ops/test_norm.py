from functools import partial

import pytest

from megatron.fused_kernels import ops
from tests.fused_kernels.ops import reference
from tests.fused_kernels.ops.reference import LAYOUTS, each_dtype, matches

# Rows within a warp, of one warp and of several; ragged; too wide for backward's registers, and
# for forward's.
SHAPES = [(3, 5), (141, 8), (70, 64), (37, 768), (9, 1600), (35, 1001), (3, 8200), (2, 16392)]
each_kind = pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])


@each_dtype
@each_kind
def test_norm(on, dtype, rms):
    op, formula = partial(ops.norm, eps=1e-5, rms=rms), partial(reference.norm, rms=rms)
    for t, h in SHAPES:
        for layout in LAYOUTS if h < 1000 else ["dense"]:
            x, weight, bias = (
                on.random(*shape, dtype=dtype, layout=layout) for shape in ((t, 1, h), (h,), (h,))
            )
            matches(on, op, formula, x, weight, None if layout == "strided" else bias)
    on.ran("norm_backward", dtype)


@each_dtype
@each_kind
def test_fused_with_the_residual(on, dtype, rms):
    def op(x, bias, residual, weight, norm_bias):
        return ops.bias_dropout_add_norm(x, bias, residual, 0.0, weight, norm_bias, 1e-5, rms=rms)

    def formula(x, bias, residual, weight, norm_bias):
        total = residual + (x if bias is None else x + bias)
        return reference.norm(total, weight, norm_bias, rms), total

    for t, h in SHAPES:
        for layout in LAYOUTS if h < 1000 else ["dense"]:
            x, residual = (on.random(t, 1, h, dtype=dtype, layout=layout) for _ in range(2))
            bias, weight, shift = (on.random(h, dtype=dtype, layout=layout) for _ in range(3))
            matches(on, op, formula, x, bias, residual, weight, shift, slack=2)
        if h < 100:
            for biases in ((None, None), (bias, None), (None, shift)):
                matches(on, op, formula, x, biases[0], residual, weight, biases[1], slack=2)
    on.ran("norm_backward", dtype)


def test_only_one_of_the_fused_outputs_is_used(on):
    x, residual, weight = on.random(5, 16), on.random(5, 16), on.random(16, grad=False)
    for index in (0, 1):
        matches(
            on,
            lambda x, y, i=index: ops.bias_dropout_add_norm(
                x, None, y, 0, weight, None, 1e-5, rms=True
            )[i],
            lambda x, y, i=index: (reference.norm(x + y, weight, None, True), x + y)[i],
            x,
            residual,
        )


@each_dtype
@each_kind
def test_zero_centered_gain(on, dtype, rms):
    for h in (24, 21):
        matches(
            on,
            partial(ops.norm, eps=1e-5, rms=rms, zero_centered=True),
            lambda x, weight, bias: reference.norm(x, 1 + weight, bias, rms),
            *(on.random(*shape, dtype=dtype) for shape in ((6, h), (h,), (h,))),
        )


def test_a_large_mean_does_not_swallow_the_variance(on):
    x = (on.random(4, 256, grad=False) + 1000).requires_grad_()
    op, formula = partial(ops.norm, eps=1e-5, rms=False), partial(reference.norm, rms=False)
    matches(on, op, formula, x, on.random(256), None, slack=30)
