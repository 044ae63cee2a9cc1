"""`megatron pretrain`: pretrain_gpt.py, for an installation without the checkout."""

from collections.abc import Sequence

from megatron.training.launch import read_config, train
from megatron.training.recipe import Recipe


def main(argv: Sequence[str]) -> None:
    train(read_config(argv), Recipe())
