"""Causal attention."""

from __future__ import annotations

import torch
from torch import Tensor

from megatron.fused_kernels.ops.masked_softmax import masked_softmax


class Documents:
    def __init__(self, first_visible: Tensor) -> None:
        self.first_visible = first_visible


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
    (sq, b, n, _), (sk, _, g, _) = q.shape, k.shape
    first = None if documents is None else documents.first_visible[:, sk - sq : sk].to(q.device)
    if window is not None:
        edge = torch.arange(sk - sq, sk, device=q.device)[None] - window
        first = edge if first is None else torch.maximum(first, edge)
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    k, v = (x.repeat_interleave(n // g, dim=1) for x in (k, v))
    probs = masked_softmax(q @ k.mT, scale, causal=True, first_visible=first, dropout=dropout)
    return (probs @ v).permute(2, 0, 1, 3).reshape(sq, b, -1)
