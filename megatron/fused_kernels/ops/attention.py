"""Causal attention, on the fastest of PyTorch's backends that can serve."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron.fused_kernels.ops.documents import Documents
from megatron.fused_kernels.ops.unfused_attention import unfused_attention
from megatron.runtime import torch_private

BACKENDS = ("auto", "flash", "fused", "unfused", "local")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    dropout: float = 0.0,
    window: int | None = None,
    documents: Documents | None = None,
    backend: str = "auto",
) -> Tensor:
    """From q [sq, b, n, d], k [sk, b, g, d] and v [sk, b, g, dv] to [sq, b, n x dv].

    The queries are the last sq of the sk positions. Each sees itself and the keys before it: at
    most `window` of them, and only those of its own document. `backend` is a preference: "flash"
    and "fused" (cuDNN) are tried first, and "unfused" or "local" is always two products around
    `masked_softmax`.
    """
    _validate(q, k, v, window, documents, backend)
    sq, b = q.shape[:2]
    if window is not None and documents is None and len(k) > sq + window:
        k, v = k[-sq - window :], v[-sq - window :]
    if window is not None and window >= len(k) - 1:
        window = None

    if backend not in ("unfused", "local"):
        # With the samples folded into the heads, sequence-first tensors already have the layout
        # that the backends read and write.
        folded = q.flatten(1, 2)[None], k.flatten(1, 2)[None], v.flatten(1, 2)[None]
        out = None
        if window is None and documents is None and sq in (1, len(k)):
            out = _standard(*folded, scale, dropout, backend)
        elif _flash_serves(*folded, dropout):
            out = (
                torch_private.flash_attention(*folded, scale, dropout, window)
                if documents is None
                else _by_document(q, k, v, scale, dropout, window, documents)
            )
        if out is not None:
            return out.reshape(sq, b, -1)
    return unfused_attention(q, k, v, scale, dropout, window, documents)


def _validate(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, documents: Documents | None, backend: str
) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"The attention backend {backend!r} is not among {BACKENDS}.")
    if not (
        q.dim() == k.dim() == v.dim() == 4
        and k.shape[:3] == v.shape[:3]
        and (q.shape[1], q.shape[3]) == (k.shape[1], k.shape[3])
        and 0 < len(q) <= len(k)
        and q.shape[2] % k.shape[2] == 0
    ):
        raise ValueError(
            "attention needs q [sq, b, n, d], k [sk, b, g, d] and v [sk, b, g, dv], with sq <= sk "
            f"and n a multiple of g, not {[*q.shape]}, {[*k.shape]} and {[*v.shape]}."
        )
    if window is not None and window < 0:
        raise ValueError(f"The window counts the keys before a query, so it cannot be {window}.")
    if documents is not None:
        samples, positions = documents.first_visible.shape
        if samples != q.shape[1] or positions < len(k):
            raise ValueError(
                f"The documents cover {samples} samples of {positions} positions, and the keys "
                f"{q.shape[1]} samples of {len(k)}."
            )


def _standard(
    q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, backend: str
) -> Tensor | None:
    """Plain causal attention on [1, s, heads, d], or None if no fused backend takes it."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    causal, sharers = q.shape[2] > 1, q.shape[1] // k.shape[1]
    if not q.is_cuda:
        if dropout or q.shape[3] != v.shape[3]:  # PyTorch would make the whole s x s matrix
            return None
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=scale, enable_gqa=sharers > 1
        )
        return out.transpose(1, 2)

    problem = cuda.SDPAParams(q, k, v, None, dropout, causal, sharers > 1)
    flash = cuda.can_use_flash_attention(problem)
    # cuDNN is the faster from Hopper on. It plans anew for each length, which rules out decoding.
    hopper = torch.cuda.get_device_capability(q.device)[0] >= 9
    wants_cudnn = not flash or backend == "fused" or (backend == "auto" and hopper)
    if causal and wants_cudnn and cuda.can_use_cudnn_attention(problem):
        choice = SDPBackend.CUDNN_ATTENTION
    elif flash:
        choice = SDPBackend.FLASH_ATTENTION
    else:  # this one takes fp32, and needs a K/V head for each query head
        if sharers > 1:
            k, v, sharers = k.repeat_interleave(sharers, 1), v.repeat_interleave(sharers, 1), 1
        if not cuda.can_use_efficient_attention(
            cuda.SDPAParams(q, k, v, None, dropout, causal, False)
        ):
            return None
        choice = SDPBackend.EFFICIENT_ATTENTION
    with sdpa_kernel(choice):
        out = F.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=sharers > 1
        )
    return out.transpose(1, 2)


def _flash_serves(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> bool:
    if not (q.is_cuda and torch_private.HAS_FLASH_ATTENTION and q.shape[3] % 8 == 0):
        return False
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    shared = q.shape[1] != k.shape[1]
    return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, dropout, False, shared))


def _by_document(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    dropout: float,
    window: int | None,
    documents: Documents,
) -> Tensor:
    """Each document as a sequence of its own. With b > 1, that takes a copy into sample order."""
    sq, b = q.shape[:2]
    *bounds, seen = documents.segments(sq, len(k), q.device)
    q, k, v = (x.transpose(0, 1).flatten(0, 1) for x in (q, k, v))
    if seen is not None:
        k, v = k.index_select(0, seen), v.index_select(0, seen)
    out = torch_private.flash_attention(q, k, v, scale, dropout, window, bounds)
    return out.unflatten(0, (b, sq)).transpose(0, 1)
