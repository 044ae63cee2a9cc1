"""A kernel of your own is one source file and one op file, like this one.

Import it before `pretrain()` or `load_kernels()` runs, and it is built, cached, checked and agreed
on like Keel's own. To try it, from this folder:

    python softcap.py
    megatron kernels status --import softcap.py
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.fused_kernels import Kernel, native, register, twins_only


def softcap(x: Tensor, cap: float) -> Tensor:
    """Squash x smoothly into (-cap, cap)."""
    if native("softcap", x.device) is not None and x.dtype == torch.float32:
        return _Softcap.apply(x.contiguous(), float(cap))
    return cap * torch.tanh(x / cap)  # the twin


class _Softcap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cap: float) -> Tensor:
        y = torch.empty_like(x)
        ctx.library, ctx.cap = native("softcap", x.device), cap
        ctx.library.call("softcap_forward", x, y, x.numel(), cap)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        ctx.library.call("softcap_backward", dy.contiguous(), y, dx, y.numel(), ctx.cap)
        return dx, None


def _forward_and_backward(x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    y = softcap(x, 30.0)
    return y, *torch.autograd.grad((y * weights).sum(), x)


def check(device: torch.device) -> None:
    x = (50 * torch.randn(7, 129, device=device)).requires_grad_()
    weights = torch.randn_like(x)
    with twins_only():
        expected = _forward_and_backward(x, weights)
    torch.testing.assert_close(_forward_and_backward(x, weights), expected)


def bench(device: torch.device) -> Callable[[], object]:
    x = torch.randn(1024, 1024, device=device, requires_grad=True)
    weights = torch.randn_like(x)
    return lambda: _forward_and_backward(x, weights)


# For a GPU, add "cuda": a .cu file whose functions take a cudaStream_t last.
register(Kernel("softcap", {"cpu": Path(__file__).with_name("softcap.cpp")}, check, bench))

if __name__ == "__main__":
    from megatron.config.kernels import KernelConfig
    from megatron.fused_kernels import load_kernels
    from megatron.runtime.job import Job

    load_kernels(KernelConfig(), Job(), names=())
    print(softcap(torch.tensor([-1000.0, 0.0, 1.0, 1000.0]), 30.0))
