"""The part of the model that one pipeline stage holds."""

import itertools
from dataclasses import dataclass

from megatron.config.model import ModelConfig
from megatron.config.stages import layers_per_stage
from megatron.parallel.mesh import Mesh


@dataclass(frozen=True)
class Stage:
    layers: range
    first: bool = True  # holds the embedding
    last: bool = True  # holds the output layer and the loss


def stages_of(config: ModelConfig, mesh: Mesh) -> list[Stage]:
    """This rank's stages: one, or several when the pipeline is interleaved."""
    counts = layers_per_stage(config, mesh.config)
    ends = list(itertools.accumulate(counts))
    return [
        Stage(range(ends[i] - counts[i], ends[i]), i == 0, i == len(counts) - 1)
        for i in range(mesh.pipeline.rank, len(counts), mesh.pipeline.size)
    ]
