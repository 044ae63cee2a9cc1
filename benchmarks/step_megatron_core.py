"""A peer: megatron-core's GPT with its local layers, so without Transformer Engine or apex.

`megatron` here is megatron-core's package: this file runs in an environment without Keel.
"""

import torch
import torch.nn.functional as F
from step_baseline import median_seconds, random_batches
from step_workloads import Workload

from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module


def build(work: Workload, device: str) -> DistributedDataParallel:
    config = TransformerConfig(
        num_layers=work.layers,
        hidden_size=work.hidden,
        ffn_hidden_size=work.mlp,
        num_attention_heads=work.heads,
        num_query_groups=work.kv_heads,
        hidden_dropout=work.dropout,
        attention_dropout=work.dropout,
        normalization="RMSNorm" if work.llama else "LayerNorm",
        activation_func=F.silu if work.llama else F.gelu,
        gated_linear_unit=work.llama,
        add_bias_linear=not work.llama,
        bf16=True,
        params_dtype=torch.bfloat16,
        attention_softmax_in_fp32=False,
        # The fusions that need neither library.
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=config.normalization),
        vocab_size=work.vocabulary,
        max_sequence_length=work.sequence,
        position_embedding_type="rope" if work.llama else "learned_absolute",
        share_embeddings_and_output_weights=not work.llama,
    )
    gradients = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    return DistributedDataParallel(config, gradients, Float16Module(config, model.to(device)))


def step_seconds(work: Workload, device: str, steps: int) -> float:
    torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(0)
    model, batches = build(work, device), random_batches(work, device)
    settings = OptimizerConfig(lr=1e-4, clip_grad=1.0, bf16=True, params_dtype=torch.bfloat16)
    optimizer = get_megatron_optimizer(settings, [model])
    positions = torch.arange(work.sequence, device=device).expand(work.micro_batch, -1)

    def step() -> None:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        for tokens, labels in batches:
            losses = model(tokens, positions, None, labels=labels)
            (losses.float().mean() / work.micro_batches).backward()
        finalize_model_grads([model])
        optimizer.step()

    return median_seconds(step, model, work, device, steps)
