from functools import partial

import pytest
import torch

from megatron.fused_kernels import ops
from tests.fused_kernels.ops import reference
from tests.fused_kernels.ops.reference import LAYOUTS, each_dtype, matches


def check(on, scores, hidden, **options):
    op = partial(ops.masked_softmax, scale=1.3, **options)
    matches(on, op, lambda scores: reference.softmax(scores * 1.3, hidden), scores, slack=2)


def future(sq, sk, device):
    return torch.ones(sq, sk, dtype=torch.bool, device=device).triu(sk - sq + 1)


@each_dtype
def test_causal_at_any_length(on, dtype):
    # The last two are more than a block holds in registers.
    for sq, sk in [(1, 1), (13, 13), (40, 40), (5, 3), (3, 1104), (2, 4099), (2, 16392)]:
        for layout in LAYOUTS if sk < 2000 else ["dense"]:
            scores = on.random(1, 2, sq, sk, dtype=dtype, layout=layout)
            check(on, scores, future(sq, sk, on.device), causal=True)
    on.ran("masked_softmax_backward", dtype)


@each_dtype
@pytest.mark.parametrize("sk", [19, 48])
def test_masks_that_broadcast(on, dtype, sk):
    scores = on.random(2, 3, 5, sk, dtype=dtype)
    check(on, scores, torch.tensor(False, device=on.device))
    for shape in [
        (2, 3, 5, sk),
        (2, 1, 5, sk),
        (1, 1, 5, sk),
        (2, 1, 1, sk),
        (5, sk),
        (2, 1, 5, 1),
    ]:
        mask = torch.rand(shape, device=on.device) < 0.4
        check(on, scores, mask, mask=mask)
        check(on, scores, mask | future(5, sk, on.device), mask=mask, causal=True)
    turned = (torch.rand(sk, 5, device=on.device) < 0.4).t()
    check(on, scores, turned, mask=turned)
    on.ran("masked_softmax_forward", dtype)


@pytest.mark.parametrize("sk", [45, 64])
@pytest.mark.parametrize("samples", [1, 2])
def test_first_visible(on, sk, samples):
    first = torch.randint(-3, sk + 3, (samples, 20), device=on.device)
    before = torch.arange(sk, device=on.device) < first[:, None, :, None]
    scores = on.random(2, 3, 20, sk)
    check(on, scores, before, first_visible=first)
    check(on, scores, before | future(20, sk, on.device), first_visible=first, causal=True)
    on.ran("masked_softmax_forward")


def test_hidden_scores_have_no_say_and_a_hidden_row_is_zero(on):
    mask = torch.zeros(2, 16, dtype=torch.bool, device=on.device)
    mask[0], mask[1, 4:] = True, True
    scores = torch.full((1, 1, 2, 16), -3e4, device=on.device).masked_fill(mask, torch.inf)
    probs = ops.masked_softmax(scores, 10.0, mask)
    assert probs[0, 0].tolist() == [[0] * 16, [0.25] * 4 + [0] * 12]


def test_bad_arguments(on):
    scores = on.random(1, 1, 4, 8)
    with pytest.raises(ValueError, match="must be bool"):
        ops.masked_softmax(scores, 1.0, torch.zeros_like(scores))
    with pytest.raises(ValueError, match=r"\[b, n, sq, sk\]"):
        ops.masked_softmax(scores[0], 1.0)
    with pytest.raises(RuntimeError, match="size"):
        ops.masked_softmax(scores, 1.0, torch.zeros(3, 8, dtype=torch.bool, device=on.device))
