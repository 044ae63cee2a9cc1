"""Any checkpoint that Keel opens, as storage for `torch.distributed.checkpoint.load`.

state = {key: DTensor or tensor, ...}  # under Keel's keys, sharded in any way
torch.distributed.checkpoint.load(state, storage_reader=StorageReader("runs/a"))
"""

import os
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from megatron.checkpoint.formats import open_checkpoint
from megatron.parallel.shards import Shard

__all__ = ["StorageReader"]


class StorageReader(dcp.StorageReader):
    """Shows each tensor as one chunk, and reads only the pieces that a rank asks for."""

    def __init__(self, path: str | os.PathLike[str], step: int | None = None) -> None:
        self._source = open_checkpoint(os.fspath(path), step)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        described: dict[str, Any] = {}
        for key, stored in self._source.tensors.items():
            size = torch.Size(stored.shape)
            chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            described[key] = dcp.TensorStorageMetadata(
                TensorProperties(stored.dtype), size, [chunk]
            )
        return dcp.Metadata(described)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            key, target = item.storage_index.fqn, planner.resolve_tensor(item)
            shape = self._source.tensors[key].shape
            self._source.read_into([Shard(key, shape, tuple(item.storage_offsets), target)])
            planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._source = open_checkpoint(os.fspath(checkpoint_id))

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return os.path.exists(checkpoint_id)
