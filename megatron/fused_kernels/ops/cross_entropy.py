"""Cross-entropy over one shard of the vocabulary."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.no_grad()
def cross_entropy_statistics(
    logits: Tensor, targets: Tensor, first: int, valid: int
) -> tuple[Tensor, Tensor]:
    columns = targets - first
    here = (columns >= 0) & (columns < valid)
    picked = logits.gather(1, torch.where(here, columns, 0)[:, None])[:, 0].float()
    return logits[:, :valid].float().logsumexp(1), torch.where(here, picked, 0)


@torch.no_grad()
def cross_entropy_gradient_(
    logits: Tensor, logsumexp: Tensor, targets: Tensor, weights: Tensor, first: int, valid: int
) -> None:
    columns = targets - first
    here = (columns >= 0) & (columns < valid)
    grad = (logits.float() - logsumexp[:, None]).exp_()
    grad[:, valid:] = 0
    grad.scatter_add_(1, torch.where(here, columns, 0)[:, None], -here.float()[:, None])
    logits.copy_(grad.mul_(weights[:, None]))
