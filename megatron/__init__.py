"""Keel: Megatron-style GPT pretraining on plain PyTorch."""

__version__ = "0.1.0"
