"""A stand-in for vLLM, for fast tests of the plugin's own logic. It never shows that a feature works."""

from importlib.metadata import version

__version__ = version("vllm").partition("+")[0]
