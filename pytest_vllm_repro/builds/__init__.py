"""From a build spec to a Python environment with that vLLM in it."""
