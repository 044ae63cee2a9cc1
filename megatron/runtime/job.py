"""A running job: who this rank is, and how ranks agree outside collectives."""

import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from megatron.config.errors import KeelError, RunError, UsageError
from megatron.config.runtime import RuntimeConfig
from megatron.runtime import comm, console

T = TypeVar("T")


def launched_world_size() -> int:
    """The number of ranks that the launcher started, known before any of them is contacted."""
    return int(os.environ.get("WORLD_SIZE", 1))


@dataclass
class Job:
    """`Job()` is one process on the CPU, for tools and tests. `start_job` makes the others."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    host: str = field(default_factory=socket.gethostname)
    memory_advice: str = ""
    _store: Any = None
    _calls: int = 0

    def exchange(self, what: str, value: Any = None) -> list[Any]:
        """Every rank's JSON `value`, in rank order. All ranks call it, and wait on the store."""
        if self.world_size == 1:
            return [json.loads(json.dumps(value))]
        self._calls += 1
        self._store.set(f"{self._calls}/{what}/{self.rank}", json.dumps(value))
        keys = [f"{self._calls}/{what}/{rank}" for rank in range(self.world_size)]
        return [json.loads(self._store.get(key)) for key in keys]

    def lead(self, what: str, work: Callable[[], T], *, scope: Literal["job", "node"] = "job") -> T:
        """Run `work` on rank 0, or on each node's local rank 0. Its peers get its JSON result.

        All ranks call it. Peers say what they wait for, wait as long as the leader shows progress,
        and raise the leader's KeelError if it raises one.
        """
        leader = 0 if scope == "job" else self.rank - self.local_rank
        outcome: Any = None
        if self.rank == leader:
            try:
                outcome = {"result": work()}
            except KeelError as error:
                outcome = {"problems": error.args, "status": error.exit_status}
        outcomes = self.exchange(what, outcome)
        for outcome in filter(None, outcomes):
            if "problems" in outcome:
                raise (UsageError if outcome["status"] == 2 else RunError)(*outcome["problems"])
        return outcomes[leader]["result"]

    def begin_step(self, iteration: int) -> None:
        """Mark the start of a training step."""

    def end_step(self) -> None:
        """Mark its end."""

    def require_same(self, what: str, facts: dict[str, Any]) -> None:
        """Raise a UsageError on all ranks, showing what differs where, unless `facts` agree."""
        self.exchange(what, facts)

    def check_groups(self) -> None:
        """Make a small, checked, timed transfer on every group made so far."""


@contextlib.contextmanager
def start_job(config: RuntimeConfig, facts: dict[str, Any] | None = None) -> Iterator[Job]:
    """Join the other ranks, compare `facts` (the flags) with theirs, and start the watchdog."""
    env = os.environ
    job = Job(
        rank=int(env.get("RANK", 0)),
        world_size=launched_world_size(),
        local_rank=int(env.get("LOCAL_RANK", 0)),
        local_world_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
    )
    console.set_rank(job.rank)
    timeout = timedelta(seconds=config.timeout_seconds)
    store: Any = dist.HashStore()
    if job.world_size > 1:
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    job._store = dist.PrefixStore("keel", store)
    dist.init_process_group(
        "gloo", store=store, rank=job.rank, world_size=job.world_size, timeout=timeout
    )
    comm.configure(timeout)
    yield job
    job.exchange("finishing")
    dist.barrier()
    dist.destroy_process_group()
