"""Tokenizers."""

from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import build_tokenizer

__all__ = ["Tokenizer", "build_tokenizer"]
