"""Hands a loader's micro-batches to the stages of this rank."""

from collections.abc import Iterator
from typing import Any

from megatron.config.errors import UsageError
from megatron.data import build_loader
from megatron.training.recipe import Setup


class Feed:
    """If the data ends on this rank, its last micro-batch repeats and `ran_out` is set.

    The rank thus still joins the step's collectives, after which all ranks discard it and stop.
    """

    def __init__(self, name: str, dataset: Any, consumed: int, setup: Setup) -> None:
        config, mesh = setup.config, setup.mesh
        self.name, self.served, self.ran_out = name, 0, False
        self._rank = setup.job.rank
        self._loader = build_loader(
            dataset,
            config.data,
            consumed=consumed,
            micro_batch_size=config.training.micro_batch_size,
            data_rank=mesh.data.rank,
            data_size=mesh.data.size,
            pin_memory=mesh.device.type == "cuda",
            timeout=config.runtime.timeout_seconds,
        )
        self._step: list[Any] = []
        self._last: Any = None

    def iterator(self, index: int) -> Iterator[Any]:
        """Yields micro-batch `index` of the current step, and reads it only when asked."""
        self._read_up_to(index + 1)
        yield self._step[index]
        raise UsageError(
            "forward_step read a second micro-batch. Each call takes one: put all that it needs "
            "into one item of the dataset."
        )

    def finish_step(self, micro_batches: int) -> None:
        self._read_up_to(micro_batches)
        self._step.clear()

    def close(self) -> None:
        self._loader.close()

    def _read_up_to(self, count: int) -> None:
        while len(self._step) < count:
            try:
                self._last = next(self._loader)
                self.served += 1
            except StopIteration:
                self.ran_out = True
                if not self.served:
                    raise UsageError(
                        f"The {self.name} data has no micro-batch for rank {self._rank}. "
                        "Give every data-parallel rank enough data."
                    ) from None
            self._step.append(self._last)
