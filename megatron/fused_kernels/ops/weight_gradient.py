"""A linear layer's weight gradient, added to its fp32 buffer inside the matrix product."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron.fused_kernels.ops import selftest
from megatron.fused_kernels.registry import Kernel, native, register, try_apex

_NAME = "weight_gradient"


@torch.no_grad()
def accumulate_weight_gradient(main_grad: Tensor, grad_output: Tensor, input: Tensor) -> None:
    """main_grad [out, in] += grad_output [t, out]' x input [t, in], with no rounding to 16 bits."""
    if grad_output.dtype == input.dtype == main_grad.dtype:
        main_grad.addmm_(grad_output.t(), input)
        return
    mixed = grad_output.dtype == input.dtype and main_grad.dtype == torch.float32
    # torch.compile cannot trace this overload's `out`.
    if mixed and native(_NAME, main_grad.device) is not None and not torch.compiler.is_compiling():
        torch.addmm(main_grad, grad_output.t(), input, out_dtype=torch.float32, out=main_grad)
    elif try_apex(_NAME, main_grad, grad_output, input) is not None:
        return
    elif mixed and _widens_products(input.device):
        main_grad.add_(torch.mm(grad_output.t(), input, out_dtype=torch.float32))
    else:
        main_grad.addmm_(grad_output.t().to(main_grad.dtype), input.to(main_grad.dtype))


def _widens_products(device: torch.device) -> bool:
    """Whether 16-bit factors can give an fp32 product. fp32 factors get no tensor cores."""
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8


def _check(device: torch.device) -> None:
    def accumulate(total: Tensor, grad_output: Tensor, input: Tensor) -> Tensor:
        total = total.clone()
        accumulate_weight_gradient(total, grad_output, input)
        return total

    for dtype, width in selftest.cases(device):
        # Small integers, whose sums are exact in fp32 and not in 16 bits.
        factors = [torch.randint(32, (64, n), device=device).to(dtype) for n in (96, width)]
        selftest.agree(accumulate, [100 * torch.randn(96, width, device=device), *factors])


def _bench(device: torch.device) -> Callable[[], object]:
    dtype, t, h = selftest.bench_size(device)
    total = torch.zeros(4 * h, h, device=device)
    grad_output, input = (torch.randn(t, n, device=device, dtype=dtype) for n in total.shape)
    return lambda: accumulate_weight_gradient(total, grad_output, input)


# The product is cuBLAS's, through PyTorch, so there is nothing to build.
register(Kernel(_NAME, {}, _check, _bench))
