"""A folder for PYTHONPATH: a vLLM plugin, and the entry point by which vLLM finds it."""
