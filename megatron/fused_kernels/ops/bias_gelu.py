"""GELU of x + bias, in the tanh form."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.fused_kernels.ops import selftest
from megatron.fused_kernels.ops.launch import fits, sources, takes
from megatron.fused_kernels.ops.pointwise import Activation
from megatron.fused_kernels.registry import Kernel, register


def bias_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    """x is [..., f] and bias is [f]."""
    if takes("bias_gelu", x) and fits(bias, x, x.shape[-1:]):
        return Activation.apply("bias_gelu", 1, x, bias)
    return F.gelu(x if bias is None else x + bias, approximate="tanh")


def _check(device: torch.device) -> None:
    for dtype, width in selftest.cases(device):
        selftest.agree(bias_gelu, selftest.inputs(device, dtype, (67, width), (width,)))


def _bench(device: torch.device) -> Callable[[], object]:
    dtype, t, h = selftest.bench_size(device)
    tensors = selftest.inputs(device, dtype, (t, 4 * h), (4 * h,))
    return selftest.forward_and_backward(bias_gelu, tensors)


register(Kernel("bias_gelu", sources("bias_gelu"), _check, _bench))
