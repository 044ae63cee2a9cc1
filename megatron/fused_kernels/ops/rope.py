"""Rotary position embedding."""

from __future__ import annotations

import torch
from torch import Tensor


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    r = 2 * cos.shape[-1]
    cos, sin = cos[:, None, None], sin[:, None, None]
    a, b = (x[..., 0:r:2], x[..., 1:r:2]) if interleaved else x[..., :r].chunk(2, dim=-1)
    pair = (a * cos - b * sin, b * cos + a * sin)
    turned = torch.stack(pair, dim=-1).flatten(-2) if interleaved else torch.cat(pair, dim=-1)
    return torch.cat((turned.to(x.dtype), x[..., r:]), dim=-1)


def split_qkv(
    qkv: Tensor, cos: Tensor | None = None, sin: Tensor | None = None, *, interleaved: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (part.flatten(2, 3) for part in qkv.split([qkv.shape[3] - 2, 1, 1], dim=3))
    if cos is None or sin is None:
        return q, k, v
    return rope(q, cos, sin, interleaved=interleaved), rope(k, cos, sin, interleaved=interleaved), v
