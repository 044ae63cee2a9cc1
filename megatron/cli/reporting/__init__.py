"""The parts of `megatron report`. None imports torch."""
