"""Replicas through FSDP2: a rank keeps its rows of every weight, and gathers a layer to use it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from megatron.parallel.mesh import Mesh
from megatron.parallel.placement import placement_of
from megatron.parallel.replicas import (
    Member,
    Portion,
    Replicas,
    Treatment,
    holders_within_replica,
    layers_of,
)
from megatron.runtime.comm import Group


class FullyShardedReplicas(Replicas):
    """`fill(module, name)` materialises a module. Each is sharded before the next is filled."""

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        mesh: Mesh,
        fill: Callable[[nn.Module, str], None],
        dtype: torch.dtype,
        wire: torch.dtype,
    ) -> None:
        super().__init__(chunks, mesh)
        self._policy = MixedPrecisionPolicy(dtype, wire, cast_forward_inputs=False)
        for chunk in chunks:
            self.placements |= {n: placement_of(w, mesh) for n, w in chunk.named_parameters()}
            for name, unit in [*layers_of(chunk), ("", chunk)]:
                fill(unit, name)
                self._shard(unit, mesh.replicas)
            for name, weight in chunk.named_parameters():
                self._add_portion(name, weight)

    def _shard(self, module: nn.Module, group: Group) -> None:
        for weight in module.parameters():
            if weight.dtype != torch.float32:
                weight.data = weight.data.float()  # the shards are the master weights
        ranks = DeviceMesh.from_group(group.process_group, self.mesh.device.type)
        sharded = fully_shard(module, mesh=ranks, mp_policy=self._policy)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    def _add_portion(self, name: str, weight: Any) -> None:
        placement = self.placements[name]
        group, (rows, *rest) = placement.groups(self.mesh)[1], placement.local_shape
        start = group.rank * -(-rows // group.size) * math.prod(rest)
        own = _local(weight).view(-1)
        if not weight.requires_grad:
            self.frozen += placement.shards(name, own, start)
            return
        weight.grad = torch.zeros_like(weight)  # FSDP2 adds to a gradient that is already there
        self.portions.append(
            Portion(
                own,
                _local(weight.grad).view(-1),
                (Member(name, placement, start, slice(0, len(own))),),
                Treatment.of(name, placement),
                holders_within_replica(placement, self.mesh),
            )
        )

    def start_update(self) -> None:
        for portion in self.portions:
            portion.gradient.zero_()

    def before_last_backward(self, chunk: int) -> None:
        """FSDP2 reduces in every backward."""

    def after_last_backward(self, chunk: int) -> None:
        """FSDP2 has waited for its reductions."""

    def _sum_over_replicas(self) -> None:
        """The same."""

    def publish_weights(self) -> None:
        """The next forward gathers them."""

    def wait_for_weights(self) -> None:
        # A forward with no backward, as in evaluation, leaves stale gathered weights behind.
        for chunk in self.chunks:
            for module in chunk.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def local_weights(self) -> Iterator[tuple[str, Tensor, bool]]:
        return ((portion.members[0].name, portion.weights, False) for portion in self.portions)

    def close(self) -> None:
        """Nothing here outlives the model."""


def _local(sharded: Any) -> Tensor:
    return sharded.detach().to_local()
