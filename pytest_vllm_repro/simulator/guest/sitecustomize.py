"""Python imports this at start-up in every process of a simulated trial."""

import importlib

importlib.import_module("vllm_repro_simulator").install()
