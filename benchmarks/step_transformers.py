"""A peer: transformers' GPT-2 or Llama, compiled, with or without Liger's kernels."""

import torch
import transformers
from step_baseline import plain_loop
from step_workloads import Workload


def config_of(work: Workload) -> transformers.PretrainedConfig:
    shared = {
        "vocab_size": work.vocabulary,
        "hidden_size": work.hidden,
        "num_hidden_layers": work.layers,
        "num_attention_heads": work.heads,
        "max_position_embeddings": work.sequence,
        "use_cache": False,
    }
    if work.llama:
        return transformers.LlamaConfig(
            **shared, intermediate_size=work.mlp, num_key_value_heads=work.kv_heads
        )
    dropouts = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), work.dropout)
    return transformers.GPT2Config(
        **shared, **dropouts, n_inner=work.mlp, activation_function="gelu_pytorch_tanh"
    )


def step_seconds(work: Workload, device: str, steps: int, *, liger: bool) -> float:
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config_of(work), attn_implementation="sdpa"
        ).train()
    # Layer by layer: all share one compilation, and the code that finds that attention needs no
    # mask, which looks at the data, stays outside it.
    for layer in model.model.layers if work.llama else model.transformer.h:
        layer.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)

    def loss_of(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return model(input_ids=tokens, labels=labels, shift_labels=labels).loss

    return plain_loop(model, loss_of, work, device, steps)
