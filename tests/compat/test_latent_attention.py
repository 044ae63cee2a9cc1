"""Latent attention and YaRN against transformers' DeepSeek-V3 with dense layers."""

import pytest
import torch
import torch.nn.functional as F

from megatron.config import parse_config
from megatron.model import GPTModel
from megatron.parallel.random import materialize
from tests import jobs

transformers = pytest.importorskip("transformers")

FLAGS = """
    --num-layers 2 --ffn-hidden-size 48 --normalization RMSNorm --norm-epsilon 1e-6 --swiglu
    --disable-bias-linear --untie-embeddings-and-output-weights --position-embedding-type rope
    --make-vocab-size-divisible-by 1 --seq-length 96 --max-position-embeddings 96
    --init-method-std 0.3 --multi-latent-attention --qk-layernorm --kv-lora-rank 12
    --qk-head-dim 6 --qk-pos-emb-head-dim 16 --v-head-dim 10
"""
NAMES = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
    "decoder.": "model.",
    "self_attention.": "self_attn.",
    "linear_q_down_proj": "q_a_proj",
    "q_layernorm": "q_a_layernorm",
    "linear_q_up_proj": "q_b_proj",
    "linear_q_proj": "q_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "kv_layernorm": "kv_a_layernorm",
    "linear_kv_up_proj": "kv_b_proj",
    "linear_proj": "o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "linear_fc2": "down_proj",
}


def as_theirs(tensors):
    renamed = {}
    for name, tensor in tensors:
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        parts = {"gate_proj": 0, "up_proj": 1} if "linear_fc1" in name else {"": None}
        for part, half in parts.items():
            renamed[name.replace("linear_fc1", part)] = tensor.chunk(2)[half] if part else tensor
    return renamed


@pytest.mark.parametrize(
    ("query_rank", "factor", "mscale", "mscale_all_dim"),
    [
        (20, 40, 1.0, 1.0),
        (None, 40, 0.707, 0.707),
        (20, 8, 1.0, 0.5),
        (20, 4, 1.0, 0),
        (20, 0, 1, 0),
    ],
)
def test_logits_and_gradients(query_rank, factor, mscale, mscale_all_dim):
    flags = f"--mscale {mscale} --mscale-all-dim {mscale_all_dim} "
    flags += f"--rotary-scaling-factor {factor}" if factor else "--rope-type rope"
    flags += f" --q-lora-rank {query_rank}" if query_rank else ""
    ours = GPTModel(parse_config(jobs.flags(FLAGS, flags)).model, 61)
    materialize(ours, torch.device("cpu"), torch.float32, seed=0)
    generator = torch.Generator().manual_seed(0)
    for weight in ours.parameters():
        if weight.dim() == 1:
            weight.data.normal_(1, 0.2, generator=generator)

    rope = {"rope_type": "default", "rope_theta": 10000.0}
    if factor:
        rope |= {"rope_type": "yarn", "factor": float(factor), "beta_fast": 32.0, "beta_slow": 1.0}
        rope |= {"original_max_position_embeddings": 4096}
        rope |= {"mscale": mscale, "mscale_all_dim": float(mscale_all_dim)}
    config = transformers.DeepseekV3Config(
        vocab_size=61,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=query_rank,
        kv_lora_rank=12,
        qk_nope_head_dim=6,
        qk_rope_head_dim=16,
        v_head_dim=10,
        max_position_embeddings=4096 * (factor or 1),
        rope_parameters=rope,
        attn_implementation="eager",
    )
    theirs = transformers.DeepseekV3ForCausalLM(config)
    theirs.load_state_dict(as_theirs(ours.state_dict().items()))

    tokens, labels = torch.randint(61, (2, 2, 96), generator=generator)
    logits = theirs(tokens).logits
    torch.testing.assert_close(ours(tokens), logits, atol=2e-4, rtol=1e-4)
    F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    ours(tokens, labels=labels).mean().backward()
    gradients = as_theirs((name, weight.grad) for name, weight in ours.named_parameters())
    jobs.assert_close(gradients, {name: w.grad for name, w in theirs.named_parameters()}, 1e-4)
