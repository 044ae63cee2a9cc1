"""What every op needs to call its kernel.

A kernel function takes its inputs, its outputs, the code of the element type, and then sizes and
real numbers. The op allocates the outputs, so `torch.compile` needs no shape function for it.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron.fused_kernels.registry import CSRC, native

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def sources(name: str, *, cpu: str | None = None) -> dict[str, Path]:
    return {"cuda": CSRC / "cuda" / f"{name}.cu", "cpu": CSRC / "cpu" / f"{cpu or name}.cpp"}


def takes(kernel: str, x: Tensor) -> bool:
    """Whether the kernel is loaded, and can read this tensor once it is contiguous."""
    library = native(kernel, x.device)
    return (
        library is not None
        and type(x) in (Tensor, torch.nn.Parameter)
        and x.dtype in _DTYPE_CODES
        and (x.dtype != torch.float16 or library.kind == "cuda")
        and x.dim() > 0
        and x.numel() > 0
        and (not x.is_cuda or x.device.index == torch.cuda.current_device())
    )


def fits(
    other: Tensor | None, x: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None
) -> bool:
    """Whether `other` is absent, or beside `x` with this shape, and `dtype` or else that of `x`."""
    return other is None or (
        type(other) in (Tensor, torch.nn.Parameter)
        and other.shape == shape
        and other.dtype == (dtype or x.dtype)
        and other.device == x.device
    )


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def draw_seed(p: float, device: torch.device) -> Tensor | None:
    """A dropout seed from the device's default generator, in the device's memory."""
    if not 0 <= p <= 1:
        raise ValueError(f"A dropout probability must be between 0 and 1, not {p}.")
    return torch.randint(1 << 62, (1,), device=device) if p else None


def partial_sums(x: Tensor, rows: int, width: int) -> Tensor:
    """Room [parts, width] for sums down columns, which a kernel gathers by parts and then adds."""
    # A GPU wants a part for each block that runs at once, within 32 MiB. On a CPU the number of
    # threads has no say, since it must not change the result.
    most = min(640, max(8, (1 << 23) // width)) if x.is_cuda else min(64, rows // 32 + 1)
    parts = min(rows, most)
    return x.new_empty((parts, width), dtype=torch.float32)


def launch(
    kernel: str,
    symbol: str,
    inputs: list[Tensor | None],
    outputs: list[Tensor | None],
    dtype: torch.dtype,
    sizes: list[int],
    reals: Sequence[float] = (),
) -> None:
    """Run one function of a kernel. The first input must be a tensor."""
    sizes, reals = [_DTYPE_CODES[dtype], *sizes], [float(real) for real in reals]
    if torch.compiler.is_compiling():
        present = [output is not None for output in outputs]
        written = [output for output in outputs if output is not None]
        torch.ops.keel.launch(
            kernel,
            symbol,
            inputs,
            written,
            present,
            [int(size) if isinstance(size, bool) else size for size in sizes],
            reals,
        )
    else:  # the dispatcher would cost more than all the rest
        _call(kernel, symbol, [*inputs, *outputs, *sizes, *reals])


def _call(kernel: str, symbol: str, arguments: list) -> None:
    library = native(kernel, arguments[0].device)
    if library is None:
        raise RuntimeError(f"The kernel {kernel} was unloaded between forward and backward.")
    library.call(symbol, *arguments)


def _call_traced(
    kernel: str,
    symbol: str,
    inputs: list[Tensor | None],
    written: list[Tensor],
    present: list[bool],
    sizes: list[int],
    reals: list[float],
) -> None:
    rest = iter(written)
    outputs = [next(rest) if here else None for here in present]
    _call(kernel, symbol, [*inputs, *outputs, *sizes, *reals])


torch.library.define(
    "keel::launch",
    "(str kernel, str symbol, Tensor?[] inputs, Tensor(a!)[] written, bool[] present, "
    "SymInt[] sizes, float[] reals) -> ()",
    tags=(torch.Tag.needs_exact_strides,),
)
torch.library.impl("keel::launch", "default", _call_traced)
torch.library.register_fake("keel::launch", lambda *arguments: None)
