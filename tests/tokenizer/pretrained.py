"""Published tokenizers, fetched once into the Hugging Face cache. Tests skip without them."""

import functools
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache

_FILES = {
    "openai-community/gpt2": ["vocab.json", "merges.txt"],
    "google-t5/t5-small": ["spiece.model"],
}


@functools.cache
def _fetch(model):
    try:
        for name in [*_FILES[model], "tokenizer.json", "tokenizer_config.json", "config.json"]:
            path = try_to_load_from_cache(model, name) or hf_hub_download(model, name)
    except Exception:
        return None
    return Path(path).parent


def pretrained(model):
    return _fetch(model) or pytest.skip(f"{model} cannot be downloaded")


def gpt2_flags():
    folder = pretrained("openai-community/gpt2")
    return ["--vocab-file", folder / "vocab.json", "--merge-file", folder / "merges.txt"]
