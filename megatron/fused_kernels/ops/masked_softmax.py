"""Scaled, masked softmax."""

from __future__ import annotations

import torch
from torch import Tensor


def masked_softmax(
    scores: Tensor,
    scale: float,
    mask: Tensor | None = None,
    causal: bool = False,
    *,
    first_visible: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    sq, sk = scores.shape[-2:]
    keys = torch.arange(sk, device=scores.device)
    hidden = keys > keys[sk - sq :, None] if causal else keys < 0
    if mask is not None:
        hidden = hidden | mask
    if first_visible is not None:
        hidden = hidden | (keys < first_visible[:, None, :, None])
    scaled = (scores.float() * scale).masked_fill(hidden, torch.finfo(torch.float32).min)
    probs = scaled.softmax(-1).masked_fill(hidden, 0)
    return torch.nn.functional.dropout(probs, dropout).to(scores.dtype)
