"""The public GPT-2, there and back. Skipped where it cannot be downloaded."""

import shutil

import pytest
import torch

from megatron.cli.convert import main as convert
from megatron.training import Callback, Recipe
from megatron.training.launch import read_config, train
from tests.checkpoint.models import our_model, reloaded
from tests.ranks import run_ranks

TEXT = (
    "The quick brown fox jumps over the lazy dog. It is a sentence that contains every letter of "
    "the alphabet, and people have long used it to test typewriters and keyboards."
)
LENGTH = 24


@pytest.fixture
def public():
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    try:
        return snapshot_download("openai-community/gpt2", allow_patterns=files)
    except Exception as error:
        pytest.skip(f"openai-community/gpt2 cannot be downloaded: {error}")


def the_text(setup):
    ids = torch.tensor(setup.tokenizer.tokenize(TEXT)[: LENGTH + 1])
    sample = {"tokens": ids[:-1], "labels": ids[1:], "position_ids": torch.arange(LENGTH)}
    return [sample | {"loss_mask": torch.ones(LENGTH)}] * 2, None, None


class Losses(Callback):
    def __init__(self):
        self.seen = []

    def after_step(self, trainer, report):
        self.seen.append(report.metrics["lm loss"])


def continue_pretraining(flags):
    losses = Losses()
    train(read_config(flags.split()), Recipe(datasets=the_text), [losses])
    return losses.seen


def test_it_imports_trains_in_parallel_and_exports(public, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(public)
    ids = torch.tensor([tokenizer.encode(TEXT)[: LENGTH + 1]])
    convert(f"--from {public} --to {tmp_path}/imported --format keel".split())
    with torch.no_grad():
        theirs = reloaded(public)(ids, labels=ids)
        ours = our_model(tmp_path / "imported")(ids)
    torch.testing.assert_close(ours[..., :50257], theirs.logits, atol=1e-3, rtol=0)

    flags = f"""--pretrained-checkpoint {tmp_path}/imported --use-checkpoint-args --mock-data
        --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --seq-length {LENGTH}
        --micro-batch-size 1 --train-iters 2 --lr 1e-5 --hidden-dropout 0 --attention-dropout 0
        --eval-iters 0 --num-workers 0 --device cpu --save {tmp_path}/run --no-save-optim
        --fused-kernels off"""
    first, second = run_ranks(4, continue_pretraining, flags)[-1]
    assert first == pytest.approx(theirs.loss.item(), rel=1e-5)
    assert second < first

    convert(f"--from {tmp_path}/run --to {tmp_path}/exported --format hf".split())
    with torch.no_grad():
        exported = reloaded(tmp_path / "exported")(ids, labels=ids)
        trained = our_model(tmp_path / "run")(ids)
    torch.testing.assert_close(trained[..., :50257], exported.logits, atol=1e-3, rtol=0)
    assert exported.loss < second
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")(TEXT) == tokenizer(
        TEXT
    )
    shutil.rmtree(tmp_path)  # 1.5 GB
