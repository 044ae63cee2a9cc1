"""The import paths that forks of Megatron-LM use."""
