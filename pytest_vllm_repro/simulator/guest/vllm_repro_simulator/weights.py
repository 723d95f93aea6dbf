"""Dummy weights that cost no RAM: those of a full-size model have no values."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from .card import report
from .stream import drop_values

# `models.full_size` puts a file of this name into the model's folder.
_MARKER = "no-values"
# Smaller weights keep their dummy values. They cost nothing, and vLLM reads some scales on the host.
_FEWEST_ELEMENTS = 2**14

have_no_values = False


def leave_out_values(module: Any) -> None:
    loader = module.DummyModelLoader
    load_model, load_weights = loader.load_model, loader.load_weights
    draw: Any = getattr(module, "initialize_single_dummy_weight", None)  # Older releases lack it.

    def begin(self: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        global have_no_values
        if Path(model_config.model, _MARKER).exists():
            have_no_values = True
            report("no-values", "the model's weights")
        return load_model(self, vllm_config, model_config, *args, **kwargs)

    def fill(self: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        # Older releases draw only floats at random, and leave packed weights as they are.
        for weight in model.parameters():
            if weight.is_cuda and needs_no_values(weight):
                drop_values(weight)
        load_weights(self, model, *args, **kwargs)

    def draw_unless_bytes(weight: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        # vLLM mends random bytes through masks, which would take as much RAM as the weight.
        if weight.is_cuda and weight.element_size() == 1 and needs_no_values(weight):
            drop_values(weight)
        else:
            draw(weight, *args, **kwargs)

    loader.load_model, loader.load_weights = begin, fill
    if draw:
        module.initialize_single_dummy_weight = draw_unless_bytes


def needs_no_values(tensor: torch.Tensor) -> bool:
    """Say whether a weight, or a tensor that is about to be drawn at random, goes without values."""
    return have_no_values and tensor.numel() >= _FEWEST_ELEMENTS
