"""The `megatron` command: one module per subcommand."""
