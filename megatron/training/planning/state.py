"""What a rank holds from one update to the next, counted on the real model's meta tensors."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn

from megatron.config import Config
from megatron.optimizer.rules import RULES
from megatron.parallel.buckets import bucket_elements, fill_buckets
from megatron.parallel.mesh import Mesh
from megatron.parallel.placement import Placement, placement_of
from megatron.parallel.replicas import layers_of
from megatron.runtime.comm import Group


@dataclass
class State:
    """Sizes are in bytes. `sent` is what the weights and gradients cost per group and update."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0  # with the fp32 master weights
    host: int = 0  # the same, if it is offloaded
    updated_elements: int = 0
    outside_layers: int = 0  # elements that FSDP2 keeps gathered during a pass
    largest_layer: int = 0  # elements that FSDP2 gathers at once
    largest_portion: int = 0  # elements
    sent: Counter[str] = field(default_factory=Counter)

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer

    def add(self, other: "State", times: int = 1) -> None:
        self.weights += times * other.weights
        self.gradients += times * other.gradients
        self.optimizer += times * other.optimizer
        self.host += times * other.host
        self.updated_elements += times * other.updated_elements
        self.outside_layers += times * other.outside_layers
        if times:
            self.largest_layer = max(self.largest_layer, other.largest_layer)
            self.largest_portion = max(self.largest_portion, other.largest_portion)
        for group, size in other.sent.items():
            self.sent[group] += times * size


def element_bytes(config: Config) -> int:
    return 4 if config.precision.dtype_name == "float32" else 2


def wire_bytes(config: Config) -> int:
    return 2 if config.precision.grad_reduce_in_bf16 else 4


def is_fully_sharded(mesh: Mesh) -> bool:
    return mesh.config.use_torch_fsdp2 and mesh.replicas.size > 1


def ring(size: int, group: Group) -> int:
    """Bytes that a rank sends to gather or scatter `size` bytes. An all-reduce does both."""
    return size * (group.size - 1) // group.size


def state_of(chunks: Iterable[nn.Module], config: Config, mesh: Mesh) -> State:
    state = State()
    for chunk in chunks:
        for portion in (_sharded if is_fully_sharded(mesh) else _bucketed)(chunk, config, mesh):
            state.add(portion)
    return state


def _bucketed(chunk: nn.Module, config: Config, mesh: Mesh) -> Iterator[State]:
    size = element_bytes(config)
    for bucket in fill_buckets(chunk, mesh):
        placement = bucket[0][2]
        replicas = placement.groups(mesh)[1]
        parts = replicas.size if config.parallel.use_distributed_optimizer else 1
        elements = bucket_elements(bucket, parts)
        state = _portion(elements // parts, placement, config, mesh, is_master=size == 4)
        state.weights, state.gradients = size * elements, 4 * elements
        back = size if parts > 1 else wire_bytes(config)
        state.sent[replicas.name] += ring(elements * (wire_bytes(config) + back), replicas)
        yield state
    yield State(weights=size * sum(w.numel() for w in chunk.parameters() if not w.requires_grad))


def _sharded(chunk: nn.Module, config: Config, mesh: Mesh) -> Iterator[State]:
    """The shards are the fp32 master weights. Every micro-batch gathers and reduces."""
    layers = [list(layer.parameters()) for _, layer in layers_of(chunk)]
    inside = {weight for layer in layers for weight in layer}
    micro_batches = config.batches.final_size // config.batches.round_size
    for weight in chunk.parameters():
        placement = placement_of(weight, mesh)
        replicas, (rows, *rest) = placement.groups(mesh)[1], placement.local_shape
        own = -(-rows // replicas.size) * math.prod(rest)
        state, moved = State(), element_bytes(config) * (2 if weight in inside else 1)
        if weight.requires_grad:
            state = _portion(own, placement, config, mesh, is_master=True)
            state.gradients, moved = 4 * own, moved + wire_bytes(config)
        state.weights = 4 * own
        state.outside_layers = 0 if weight in inside else weight.numel()
        state.sent[replicas.name] += micro_batches * own * (replicas.size - 1) * moved
        yield state
    yield State(largest_layer=max((sum(w.numel() for w in layer) for layer in layers), default=0))


def _portion(
    elements: int, placement: Placement, config: Config, mesh: Mesh, *, is_master: bool
) -> State:
    """The optimizer's share of weights that this rank updates as one flat tensor."""
    state = State(updated_elements=elements, largest_portion=elements)
    moments = len(RULES[config.optimizer.optimizer].state_names)
    if config.parallel.optimizer_cpu_offload:
        state.host = 4 * elements * (moments + 1)
    else:
        state.optimizer = 4 * elements * (moments + (not is_master))
    if placement.across_tensor == "partial":
        tensor = placement.groups(mesh)[0]
        state.sent[tensor.name] += 2 * ring(4 * elements, tensor)
    if placement.tied:
        state.sent[mesh.embedding.name] += 2 * ring(4 * elements, mesh.embedding)
    return state
