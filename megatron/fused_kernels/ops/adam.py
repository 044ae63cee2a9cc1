"""AdamW."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.no_grad()
def adam_step(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    weights: Tensor | None,
    scalars: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    lr, decay, step, multiplier, skip = scalars.unbind()
    g = grad * multiplier
    m = exp_avg * beta1 + g * (1 - beta1)
    v = exp_avg_sq * beta2 + g * g * (1 - beta2)
    update = m / (1 - beta1 ** step.double()) / ((v / (1 - beta2 ** step.double())).sqrt() + eps)
    for old, new in (
        (master, master * (1 - lr * decay) - lr * update),
        (exp_avg, m),
        (exp_avg_sq, v),
    ):
        torch.where(skip != 0, old, new, out=old)
    if weights is not None:
        weights.copy_(master)
