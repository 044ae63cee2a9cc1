"""SwiGLU: silu(gate) x up."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.fused_kernels.ops import selftest
from megatron.fused_kernels.ops.launch import fits, sources, takes
from megatron.fused_kernels.ops.pointwise import Activation
from megatron.fused_kernels.registry import Kernel, register


def swiglu(x: Tensor, bias: Tensor | None) -> Tensor:
    """From x + bias [..., 2f], which holds the gate and then up, to [..., f]."""
    if x.shape[-1] % 2:
        raise ValueError(f"swiglu needs two equal halves, and x is {x.shape[-1]} wide.")
    if takes("swiglu", x) and fits(bias, x, x.shape[-1:]):
        return Activation.apply("swiglu", 2, x, bias)
    gate, up = (x if bias is None else x + bias).chunk(2, dim=-1)
    return F.silu(gate) * up


def _check(device: torch.device) -> None:
    for dtype, width in selftest.cases(device):
        selftest.agree(swiglu, selftest.inputs(device, dtype, (67, 2 * width), (2 * width,)))


def _bench(device: torch.device) -> Callable[[], object]:
    dtype, t, h = selftest.bench_size(device)
    tensors = selftest.inputs(device, dtype, (t, 6 * h))
    return selftest.forward_and_backward(lambda x: swiglu(x, None), tensors)


register(Kernel("swiglu", sources("swiglu"), _check, _bench))
