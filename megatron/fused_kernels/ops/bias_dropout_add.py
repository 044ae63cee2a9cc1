"""residual + dropout(x + bias)."""

from __future__ import annotations

import torch
from torch import Tensor


def twin(x: Tensor, bias: Tensor | None, residual: Tensor | None, p: float) -> Tensor:
    y = x if bias is None else x + bias
    if p:
        y = torch.nn.functional.dropout(y, p)
    return y if residual is None else residual + y


bias_dropout_add = twin
