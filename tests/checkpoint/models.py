"""A folder's model, as Keel and as transformers load it."""

import pytest
import torch

from megatron.checkpoint import open_checkpoint
from megatron.model.gpt import GPTModel
from megatron.parallel.mesh import Mesh
from megatron.parallel.placement import weight_shards
from megatron.parallel.random import materialize


def our_model(path):
    source = open_checkpoint(path)
    model = GPTModel(source.model, source.vocab_size)
    materialize(model, torch.device("cpu"), torch.float32, None)
    shards = weight_shards(model, Mesh())
    assert {shard.key for shard in shards} == set(source.weight_keys)
    source.read_into(shards)
    return model.eval()


def reloaded(folder):
    transformers = pytest.importorskip("transformers")  # here, so that ranks are spared it
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    return model.eval()
