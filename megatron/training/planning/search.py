"""The layouts and micro-batch sizes that fit a cluster, fastest first."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron.config import Config
from megatron.config.layout import AXES, Workload
from megatron.config.parallel import ParallelConfig
from megatron.config.planning import ClusterConfig
from megatron.config.stages import layers_per_stage
from megatron.model import GPTModel, Stage
from megatron.parallel.mesh import Mesh
from megatron.training.planning.estimate import Estimate, Estimator, usable_bytes
from megatron.training.planning.ranks import imagined_mesh
from megatron.training.planning.speed import update_seconds
from megatron.training.planning.state import State, state_of

SIZES = (*AXES, "expert_model_parallel_size")
_MICRO_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_CHUNKS = (2, 4, 8)
_STAGE_FLAGS = (
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
    "pipeline_model_parallel_layout",
)
_RECOMPUTE_FLAGS = ("recompute_granularity", "recompute_activations", "checkpoint_activations")
_SHORTEST_CONTEXT_PIECE = 1024


@dataclass(frozen=True)
class Candidate:
    config: Config
    chunks: int
    peak: int  # bytes, on the fullest rank
    seconds: float  # per update


class Search:
    """`typed` names the fields that the user gave. Those stay as they are in `base`."""

    def __init__(
        self, base: Config, typed: Collection[str], cluster: ClusterConfig, vocab_size: int
    ) -> None:
        self._base, self._typed, self._cluster, self._vocab_size = base, typed, cluster, vocab_size
        self._room = usable_bytes(cluster.device)
        self._modules: dict[tuple[Any, ...], GPTModel] = {}
        self.layouts = 0  # that work, whether they fit in memory or not
        self.least_bytes: int | None = None  # what the most frugal of them needs

    def ranked(self) -> list[Candidate]:
        """The fastest way to run each layout that fits."""
        found = []
        for layout in self._layouts():
            self.layouts += 1
            fitting = [c for sharding in self._shardings(layout) for c in self._fitting(sharding)]
            if fitting:
                found.append(min(fitting, key=lambda candidate: candidate.seconds))
        return sorted(found, key=lambda candidate: (candidate.seconds, candidate.peak))

    def _layouts(self) -> Iterator[ParallelConfig]:
        base, typed = self._base, self._typed
        length, batch = base.data.seq_length, base.training.global_batch_size
        micro = base.training.micro_batch_size if "micro_batch_size" in typed else 1
        workload = Workload(base.model, length, micro, batch, base.world_size)
        # A config drops sequence parallelism at a tensor size of 1, so start from a larger one.
        start = dataclasses.replace(
            base.parallel,
            tensor_model_parallel_size=2,
            sequence_parallel=True,
            expert_tensor_parallel_size=base.parallel.expert_tensor_parallel_size
            if "expert_tensor_parallel_size" in typed
            else 0,
        )
        for layout in workload.layouts(start):
            if any(getattr(layout, a) != getattr(base.parallel, a) for a in SIZES if a in typed):
                continue
            context = 1 if "context_parallel_size" in typed else layout.context_parallel_size
            if context > 1 and length // context < _SHORTEST_CONTEXT_PIECE:
                continue
            if "expert_tensor_parallel_size" in typed:
                size = base.parallel.expert_tensor_parallel_size
                layout = dataclasses.replace(layout, expert_tensor_parallel_size=size)
            elif base.model.num_experts and layout.tensor_model_parallel_size > 1:
                whole_experts = dataclasses.replace(layout, expert_tensor_parallel_size=1)
                if not any(workload.problems(whole_experts)):
                    yield whole_experts
            if not any(workload.problems(layout)):
                yield layout

    def _shardings(self, layout: ParallelConfig) -> Iterator[Config]:
        world = self._base.world_size
        alone = world == layout.tensor_model_parallel_size * layout.pipeline_model_parallel_size
        options: list[dict[str, Any]] = [{}]
        if not (alone or layout.use_distributed_optimizer or layout.use_torch_fsdp2):
            options = [{"use_distributed_optimizer": True, "overlap_param_gather": True}]
            if layout.pipeline_model_parallel_size == 1 and layout.pipeline_schedule == "1f1b":
                options.append({"use_torch_fsdp2": True})
        for option in options:
            config = dataclasses.replace(self._base, parallel=dataclasses.replace(layout, **option))
            if not self._base.model.num_experts or not any(self._problems(config)):
                yield config

    def _fitting(self, config: Config) -> Iterator[Candidate]:
        mesh, ranks = imagined_mesh(config), config.parallel.pipeline_model_parallel_size
        parts: dict[tuple[Any, ...], State] = {}
        variants = [config.parallel]
        if ranks > 1 and not any(name in self._typed for name in _STAGE_FLAGS):
            variants += [
                dataclasses.replace(config.parallel, num_virtual_stages_per_pipeline_rank=chunks)
                for chunks in _CHUNKS
                if config.model.num_layers % (ranks * chunks) == 0
            ]
        for parallel in variants:
            for micro in self._micro_batch_sizes(config):
                training = dataclasses.replace(config.training, micro_batch_size=micro)
                sized = dataclasses.replace(config, parallel=parallel, training=training)
                if any(sized.batches.problems()):
                    break
                if parallel.use_torch_fsdp2:  # its traffic grows with the number of micro-batches
                    parts.clear()
                candidate = self._try(sized, mesh, parts)
                if candidate is None and not any(name in self._typed for name in _RECOMPUTE_FLAGS):
                    redoing = dataclasses.replace(parallel, recompute_granularity="full")
                    candidate = self._try(dataclasses.replace(sized, parallel=redoing), mesh, parts)
                    if candidate:
                        yield candidate
                    break
                if candidate is None:
                    break
                yield candidate

    def _micro_batch_sizes(self, config: Config) -> Sequence[int]:
        fixed = "micro_batch_size" in self._typed
        return [config.training.micro_batch_size] if fixed else _MICRO_BATCH_SIZES

    def _try(self, config: Config, mesh: Mesh, parts: dict[Any, State]) -> Candidate | None:
        mesh = dataclasses.replace(mesh, config=config.parallel)
        estimator = Estimator(config, mesh, self._vocab_size)
        estimates: list[Estimate] = []
        for rank, stages in _telling_ranks(config):
            state = State()
            for stage in stages:
                for part, times in _parts(stage, config).items():
                    if part not in parts:
                        parts[part] = self._state_of(part, config, mesh)
                    state.add(parts[part], times)
            estimates.append(estimator.of_rank(rank, stages, state))
        peak = max(estimate.peak for estimate in estimates)
        self.least_bytes = min(peak, self.least_bytes or peak)
        if peak > self._room:
            return None
        seconds = update_seconds(estimates, estimator.shapes, self._cluster)
        return Candidate(config, len(estimates[0].stages), peak, seconds)

    def _state_of(self, part: Stage, config: Config, mesh: Mesh) -> State:
        """Building a module is the slow step, and only these sizes change its shapes."""
        key = part, mesh.tensor.size, mesh.expert.size, mesh.expert_tensor.size
        if key not in self._modules:
            self._modules[key] = GPTModel(config.model, self._vocab_size, mesh, part)
        return state_of([self._modules[key]], config, mesh)

    def _problems(self, config: Config) -> Iterator[str]:
        training, length = config.training, config.data.seq_length
        workload = Workload(config.model, length, 1, training.global_batch_size, config.world_size)
        return workload.problems(config.parallel)


def _parts(stage: Stage, config: Config) -> Counter[Stage]:
    """A stage as its ends and so many times one layer of each kind, which is quick to count."""
    parts: Counter[Stage] = Counter()
    if stage.first or stage.last:
        parts[Stage(range(0), stage.first, stage.last)] = 1
    has_experts = config.model.has_experts
    for kind, count in Counter(map(has_experts, stage.layers)).items():
        sample = next(n for n in range(config.model.num_layers) if has_experts(n) == kind)
        parts[Stage(range(sample, sample + 1), False, False)] = count
    return parts


def _telling_ranks(config: Config) -> Iterator[tuple[int, list[Stage]]]:
    """Of pipeline ranks that hold the same, the first holds the most micro-batches."""
    counts = layers_per_stage(config.model, config.parallel)
    ranks, ends = config.parallel.pipeline_model_parallel_size, [0, *itertools.accumulate(counts)]
    sparse = [0, *itertools.accumulate(map(config.model.has_experts, range(ends[-1])))]
    seen = set()
    for rank in range(ranks):
        own = range(rank, len(counts), ranks)
        content = (
            0 < rank < ranks - 1,
            *((counts[i], sparse[ends[i + 1]] - sparse[ends[i]]) for i in own),
        )
        if content not in seen or rank == ranks - 1:
            seen.add(content)
            yield (
                rank,
                [Stage(range(ends[i], ends[i + 1]), i == 0, i == len(counts) - 1) for i in own],
            )
