"""The `vllm-repro` command: one module per subcommand."""
