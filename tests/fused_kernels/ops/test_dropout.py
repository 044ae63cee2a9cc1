import ctypes
import itertools

import pytest
import torch

from megatron.fused_kernels import ops, registry
from tests.fused_kernels.ops import reference
from tests.fused_kernels.ops.providers import COMPILERS, build
from tests.fused_kernels.ops.reference import close, each_dtype


def alone(x, p):
    return ops.bias_dropout_add(x, None, None, p)


def before_a_norm(x, p):
    gain = x.new_ones(x.shape[-1])
    return ops.bias_dropout_add_norm(x, None, torch.zeros_like(x), p, gain, None, 1e-5, rms=True)[1]


def after_a_softmax(x, p):
    return ops.masked_softmax(x[None, None], 1.0, dropout=p)[0, 0] * x.shape[-1]


each_op = pytest.mark.parametrize("drop", [alone, before_a_norm, after_a_softmax])


def kept(on, drop, p=0.5, shape=(256, 512)):
    return drop(torch.ones(shape, device=on.device), p) != 0


def unrelated(a, b):
    """Two fair masks agree at half of the places, within five standard deviations."""
    return abs((a == b).double().mean().item() - 0.5) < 5 * 0.5 / a.numel() ** 0.5


@each_op
@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_keep_rate_and_scale(on, drop, p):
    out = drop(torch.ones(256, 512, device=on.device), p)
    mask, deviation = (out != 0).double(), (p * (1 - p)) ** 0.5
    assert abs(mask.mean() - (1 - p)) < 5 * deviation / mask.numel() ** 0.5
    # Rows and columns vary as much as independent draws would, and no more.
    for dim, count in enumerate(mask.shape):
        assert 0.8 < mask.mean(dim).std() / (deviation / count**0.5) < 1.2
    assert torch.allclose(out[out != 0], out.new_tensor(1 / (1 - p)))


@each_op
def test_masks_are_independent_across_calls_seeds_and_places(on, drop):
    masks = []
    for seed in (1, 2, 3):  # neighbouring seeds, as replicas have
        torch.manual_seed(seed)
        masks += [kept(on, drop), kept(on, drop)]
    assert all(unrelated(a, b) for a, b in itertools.combinations(masks, 2))
    for dim, shift in itertools.product((0, 1), (1, 2, 3, 4, 7, 8, 16, 32, 64, 100)):
        assert unrelated(masks[0], masks[0].roll(shift, dim))
    signs = masks[0].float() * 2 - 1
    assert (signs @ signs.t()).triu(1).abs().max() < 6 * 512**0.5  # no two rows are alike


@each_op
def test_the_generator_alone_decides(on, drop):
    torch.manual_seed(5)
    first = kept(on, drop, shape=(8, 40))
    torch.manual_seed(5)
    assert kept(on, drop, p=0.0, shape=(8, 40)).all()  # and draws nothing
    assert torch.equal(kept(on, drop, shape=(8, 40)), first)


@each_op
def test_the_ends_of_the_range(on, drop):
    assert not drop(torch.ones(4, 16, device=on.device), 1.0).any()
    with pytest.raises(ValueError, match="between 0 and 1"):
        drop(torch.ones(4, 16, device=on.device), 1.5)


def replayed(on, op, formula, *tensors):
    """Backward is the gradient of the formula with forward's mask, whatever was drawn since."""

    def seeded(*tensors):
        torch.manual_seed(9)
        out = op(*tensors)
        torch.manual_seed(10)
        return out

    reference.matches(on, seeded, formula, *tensors, slack=2)


def mask_of(on, drop, shape, dtype):
    torch.manual_seed(9)
    return (drop(torch.ones(shape, device=on.device, dtype=dtype), 0.3) != 0).double() / 0.7


@each_dtype
@pytest.mark.parametrize("t, h", [(70, 24), (35, 45), (3, 8200)])
def test_backward_uses_forwards_mask(on, dtype, t, h):
    x, residual = (on.random(t, h, dtype=dtype) for _ in range(2))
    bias, weight = (on.random(h, dtype=dtype) for _ in range(2))

    mask = mask_of(on, alone, (t, h), dtype)
    replayed(
        on,
        lambda x, bias, residual: ops.bias_dropout_add(x, bias, residual, 0.3),
        lambda x, bias, residual: residual + (x + bias) * mask,
        *(x, bias, residual),
    )

    def fused(x, bias, residual, weight):
        total = residual + (x + bias) * mask
        return reference.norm(total, weight, None, False), total

    replayed(
        on,
        lambda x, b, y, w: ops.bias_dropout_add_norm(x, b, y, 0.3, w, None, 1e-5, rms=False),
        fused,
        *(x, bias, residual, weight),
    )

    mask = mask_of(on, after_a_softmax, (t, h), dtype)
    hidden = torch.ones(t, h, dtype=torch.bool, device=on.device).triu(h - t + 1)
    replayed(
        on,
        lambda x: ops.masked_softmax(x[None, None], 1.0, causal=True, dropout=0.3)[0, 0],
        lambda x: reference.softmax(x, hidden) * mask,
        x,
    )


def test_the_mask_does_not_depend_on_alignment(on_kernel):
    """Forward and backward may each take either of a kernel's two forms."""
    for drop in (alone, before_a_norm, after_a_softmax):
        outs = []
        for layout in ("dense", "misaligned"):
            x = on_kernel.random(9, 64, layout=layout, grad=False).fill_(1)
            torch.manual_seed(3)
            outs.append(drop(x, 0.5))
        close(outs[0], outs[1])


def test_philox_gives_its_authors_known_answer(tmp_path):
    source = tmp_path / "philox.cu"
    header = (registry.CSRC / "cuda" / "dropout.cuh").read_text().replace("#pragma once", "")
    source.write_text(header + 'extern "C" void draw(uint32_t (&out)[4]) { philox(0, 0, out); }')
    command = [*COMPILERS["emulated"], f"-I{registry.CSRC / 'cuda'}"]
    out = (ctypes.c_uint32 * 4)()
    ctypes.CDLL(str(build(command, source))).draw(out)
    assert list(out) == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]  # Random123's kat_vectors
