"""From a model provider to trainable replicas, in order: build, fill, wrap."""

import random

import numpy as np
import torch
from torch import nn

from megatron.config import Config
from megatron.fused_kernels.registry import registered
from megatron.model.stage import stages_of
from megatron.parallel.buckets import BucketedReplicas
from megatron.parallel.random import materialize
from megatron.parallel.replicas import Replicas
from megatron.training.recipe import Recipe, Setup


def kernels_needed(config: Config) -> list[str]:
    model = config.model
    unused = {
        "bias_gelu": model.activation != "gelu_tanh",
        "swiglu": model.activation != "swiglu",
        "adam": config.optimizer.optimizer == "sgd",
        "moe_permute": not model.num_experts,
        "fp8_cast": not config.fp8.fp8_format,
        "fp8_norm": not (config.fp8.fp8_format and config.fp8.delayed),
        "fp8_add_norm": not (config.fp8.fp8_format and config.fp8.delayed),
    }
    return [name for name in registered() if not unused.get(name)]


def build_replicas(setup: Setup, recipe: Recipe) -> Replicas:
    config, mesh = setup.config, setup.mesh
    dtype, seed = getattr(torch, config.precision.dtype_name), config.training.seed
    wire = torch.bfloat16 if config.precision.grad_reduce_in_bf16 else torch.float32

    def fill(module: nn.Module, name: str = "") -> None:
        on_cpu = config.training.use_cpu_initialization
        materialize(module, mesh.device, dtype, seed, prefix=name, draw_on_cpu=on_cpu)

    chunks = []
    for stage in stages_of(config.model, mesh):
        seed_everything(seed)  # a fork's plain modules must start alike on all ranks
        chunks.append(recipe.model(setup, stage))

    if config.parallel.use_torch_fsdp2 and max(mesh.replicas.size, mesh.expert_replicas.size) > 1:
        from megatron.parallel.fully_sharded import FullyShardedReplicas  # slow to import

        return FullyShardedReplicas(chunks, mesh, fill, dtype, wire)
    for chunk in chunks:
        fill(chunk)
    return BucketedReplicas(chunks, mesh, wire)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
