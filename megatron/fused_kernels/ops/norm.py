"""Layer norm and RMS norm."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from megatron.fused_kernels.ops.bias_dropout_add import bias_dropout_add


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    *,
    rms: bool,
    zero_centered: bool = False,
) -> Tensor:
    gain = weight.float() + 1 if zero_centered else weight.float()
    y = (F.rms_norm if rms else F.layer_norm)(x.float(), gain.shape, gain, eps=eps)
    return (y if bias is None else y + bias).to(weight.dtype)


def bias_dropout_add_norm(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    p: float,
    weight: Tensor,
    norm_bias: Tensor | None,
    eps: float,
    *,
    rms: bool,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    total = bias_dropout_add(x, bias, residual, p)
    return norm(total, weight, norm_bias, eps, rms=rms, zero_centered=zero_centered), total
