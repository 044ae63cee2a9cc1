"""Weight gradients, accumulated in fp32."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.no_grad()
def accumulate_weight_gradient(main_grad: Tensor, grad_output: Tensor, input: Tensor) -> None:
    main_grad.addmm_(grad_output.t().float(), input.float())
