"""Data parallelism: what the optimizer sees of it, whichever way the replicas share their work."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from megatron.config.errors import UsageError
from megatron.parallel.mesh import Mesh
from megatron.parallel.placement import Placement, buffer_shards
from megatron.parallel.shards import Shard
from megatron.runtime import comm


@dataclass(frozen=True)
class Member:
    """The elements of parameter `name` from `start` on lie at `span` of a portion."""

    name: str
    placement: Placement
    start: int
    span: slice


@dataclass(frozen=True)
class Treatment:
    """What parameters must have in common to be reduced and updated as one flat tensor."""

    decays: bool
    vocabulary: bool
    across_tensor: str
    expert: bool
    tied_as: str | None  # a tied weight stands alone, so that both its stages cut it alike

    @classmethod
    def of(cls, name: str, placement: Placement) -> "Treatment":
        return cls(
            len(placement.shape) > 1 and not name.endswith(".bias"),
            placement.vocabulary,
            placement.across_tensor,
            placement.expert,
            name if placement.tied else None,
        )


@dataclass(frozen=True)
class Portion:
    """Flat weights that this rank updates, with their fp32 gradient."""

    weights: Tensor
    gradient: Tensor
    members: tuple[Member, ...]
    treatment: Treatment
    holders: int  # the ranks that hold this very portion

    def shards(self, flat: Tensor, prefix: str = "") -> Iterator[Shard]:
        """Views of a tensor that is laid out like `weights`."""
        for member in self.members:
            yield from member.placement.shards(
                prefix + member.name, flat[member.span], member.start
            )


def holders_within_replica(placement: Placement, mesh: Mesh) -> int:
    tensor = 1 if placement.across_tensor == "split" else placement.groups(mesh)[0].size
    return tensor * (mesh.embedding.size if placement.tied else 1)


def layers_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of a model's outermost module lists: weights are gathered one such at a time."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            yield prefix + name, child
        else:
            yield from layers_of(child, f"{prefix}{name}.")


class Replicas(ABC):
    """This rank's model chunks, joined with their copies on other ranks. Gradients are summed."""

    def __init__(self, chunks: Sequence[nn.Module], mesh: Mesh) -> None:
        self.chunks, self.mesh = chunks, mesh
        self.portions: list[Portion] = []
        self.placements: dict[str, Placement] = {}
        self.frozen: list[Shard] = []
        self._copies_compared = False

    @abstractmethod
    def start_update(self) -> None:
        """Zero the gradients."""

    @abstractmethod
    def before_last_backward(self, chunk: int) -> None:
        """From now on, this chunk's gradients may be reduced as they complete."""

    @abstractmethod
    def after_last_backward(self, chunk: int) -> None:
        """This chunk's gradients are complete, those that were put off too."""

    @abstractmethod
    def _sum_over_replicas(self) -> None: ...

    @abstractmethod
    def publish_weights(self) -> None:
        """Start bringing the portions' new weights to the replicas."""

    @abstractmethod
    def wait_for_weights(self) -> None: ...

    @abstractmethod
    def local_weights(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Each parameter's name, its elements on this rank, and whether all replicas hold those."""

    @abstractmethod
    def close(self) -> None:
        """Let the model be freed."""

    def finish_gradients(self) -> None:
        """Afterwards, every portion has its whole gradient."""
        self._sum_over_replicas()
        for portion in self.portions:
            if portion.members and portion.treatment.across_tensor != "split":
                self._settle_copies(portion)
        self._copies_compared = True
        tied = {p.treatment.tied_as: p.gradient for p in self.portions if p.treatment.tied_as}
        for name in sorted(tied):
            comm.all_reduce(tied[name], self.mesh.embedding)

    def weight_shards(self) -> list[Shard]:
        """What a checkpoint saves and loads. After loading, publish the weights."""
        trained = [shard for portion in self.portions for shard in portion.shards(portion.weights)]
        return trained + self.frozen + [s for chunk in self.chunks for s in buffer_shards(chunk)]

    def _settle_copies(self, portion: Portion) -> None:
        """Give all holders of a portion the same gradient, to the bit.

        Two communicators, or two GPUs, may add the same numbers in different orders. Without the
        broadcasts, the copies of a weight would drift apart in a healthy job.
        """
        tensor, replicas = portion.members[0].placement.groups(self.mesh)
        if tensor.size == 1:
            return
        if portion.treatment.across_tensor == "partial":
            comm.all_reduce(portion.gradient, tensor)
            if tensor.size > 2 and not self.mesh.config.splits_state:
                comm.broadcast(portion.gradient, 0, replicas)
            return
        own = None if self._copies_compared else portion.gradient.clone()
        comm.broadcast(portion.gradient, 0, tensor)
        if own is not None:
            _require_alike(portion, own)


def _require_alike(portion: Portion, own: Tensor) -> None:
    """The broadcast is there for rounding. It must not hide a gradient that should be summed."""
    floor = 1e-3 * portion.gradient.norm()
    for member in portion.members:
        first = portion.gradient[member.span]
        if (own[member.span] - first).norm() > 0.05 * first.norm() + floor:
            raise UsageError(
                f"Every tensor-parallel rank holds {member.name}, but their gradients for it "
                "differ. If each applies it to its own heads or columns, declare it with "
                "`parameter(copied(shape, mesh, partial=True))`, so that they are summed."
            )
