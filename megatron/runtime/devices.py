"""Choosing this rank's device, and following work on a GPU."""

from typing import Any

import torch

from megatron.config.errors import UsageError
from megatron.config.runtime import RuntimeConfig


def choose_device(config: RuntimeConfig, local_rank: int) -> torch.device:
    """Ranks take their node's GPUs in turn. Two that land on one GPU are caught afterwards."""
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        reason = (
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch"
            if torch.version.cuda is None
            else "torch finds no usable GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        )
        raise UsageError(f"--device cuda was asked for, but {reason}, or pass --device cpu.")
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def gpu_identity(device: torch.device) -> str | None:
    """The same for one GPU, whatever CUDA_VISIBLE_DEVICES calls it."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def nccl_version() -> str | None:
    if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        return None
    return ".".join(map(str, torch.cuda.nccl.version()))


class CudaStreams:
    """A `record.Device`: NCCL's calls return once they are queued."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def serves(self, backend: str, tensor: Any) -> bool:
        return "nccl" in backend and (tensor is None or tensor.is_cuda)

    def stream(self) -> int:
        return torch.cuda.current_stream(self._device).cuda_stream

    def attach(self) -> None:
        """A new thread starts on GPU 0, where even a query would cost every rank a context."""
        torch.cuda.set_device(self._device)

    def mark(self, timed: bool = False) -> Any:
        event = torch.cuda.Event(enable_timing=timed)
        event.record(torch.cuda.current_stream(self._device))
        return event
