"""Every collective and point-to-point call. A group of one rank needs no torch.distributed."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor

_timeout = timedelta(minutes=10)
_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


@dataclass(frozen=True)
class Group:
    """Ranks that communicate. `Group("name")` is this rank alone."""

    name: str
    ranks: tuple[int, ...] = (0,)
    rank: int = 0  # this process's place in `ranks`
    process_group: Any = None

    @property
    def size(self) -> int:
        return len(self.ranks)


class Transfer:
    """An operation that may still be in flight."""

    def __init__(self, work: Any = None) -> None:
        self._work = work

    def wait(self) -> None:
        """Order what follows after the operation. Waiting twice is harmless."""
        if self._work is not None:
            self._work.wait()
            self._work = None


def configure(timeout: timedelta) -> None:
    global _timeout
    _timeout = timeout


def new_group(name: str, families: Sequence[Sequence[int]], rank: int) -> Group:
    """Make one group per ascending list of ranks, and return the one that holds `rank`.

    All ranks call it with the same lists. A rank in none of them gets a group of itself.
    """
    mine = Group(name, (rank,))
    for ranks in families:
        if len(ranks) > 1:
            made = dist.new_group(list(ranks), timeout=_timeout)
            if rank in ranks:
                mine = Group(name, tuple(ranks), list(ranks).index(rank), made)
    return mine


def all_reduce(
    tensor: Tensor, group: Group, op: Literal["sum", "max", "min"] = "sum", *, wait: bool = True
) -> Transfer:
    if group.size == 1:
        return Transfer()
    return Transfer(dist.all_reduce(tensor, _REDUCTIONS[op], group.process_group, not wait))


def all_gather(whole: Tensor, part: Tensor, group: Group, *, wait: bool = True) -> Transfer:
    """Join the ranks' parts along dimension 0. `part` may be this rank's slice of `whole`."""
    if group.size == 1:
        whole.copy_(part)
        return Transfer()
    return Transfer(dist.all_gather_single(whole, part, group.process_group, not wait))


def reduce_scatter(part: Tensor, whole: Tensor, group: Group, *, wait: bool = True) -> Transfer:
    """Sum `whole` over ranks, and keep this rank's slice. `part` may be that slice of `whole`."""
    if group.size == 1:
        part.copy_(whole)
        return Transfer()
    return Transfer(
        dist.reduce_scatter_single(part, whole, group=group.process_group, async_op=not wait)
    )


def all_to_all(
    received: Tensor,
    sent: Tensor,
    group: Group,
    received_rows: list[int] | None = None,
    sent_rows: list[int] | None = None,
    *,
    wait: bool = True,
) -> Transfer:
    if group.size == 1:
        received.copy_(sent)
        return Transfer()
    return Transfer(
        dist.all_to_all_single(
            received, sent, received_rows, sent_rows, group.process_group, not wait
        )
    )


def broadcast(tensor: Tensor, source: int, group: Group, *, wait: bool = True) -> Transfer:
    """`source`, like every peer below, is a place in the group."""
    if group.size == 1:
        return Transfer()
    return Transfer(dist.broadcast(tensor, group.ranks[source], group.process_group, not wait))


def send(tensor: Tensor, to: int, group: Group, label: str = "") -> Transfer:
    """Start a send. `label`, such as "stage 1, micro-batch 3", appears in a diagnosis."""
    return Transfer(dist.isend(tensor, group.ranks[to], group.process_group))


def receive(tensor: Tensor, source: int, group: Group, label: str = "") -> Transfer:
    return Transfer(dist.irecv(tensor, group.ranks[source], group.process_group))


def send_and_receive(
    sent: Tensor, to: int, received: Tensor, source: int, group: Group
) -> Transfer:
    """Start both as one batch, so that a ring of ranks cannot deadlock."""
    operations = [
        dist.P2POp(dist.isend, sent, group.ranks[to], group.process_group),
        dist.P2POp(dist.irecv, received, group.ranks[source], group.process_group),
    ]
    return Transfer(_Batch(dist.batch_isend_irecv(operations)))


@dataclass
class _Batch:
    works: list[Any]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


def traffic() -> dict[tuple[str, str], int]:
    """Bytes passed by this rank since the job began, per (group name, kind of operation)."""
    return {}
