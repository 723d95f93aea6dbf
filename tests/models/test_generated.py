import json
from pathlib import Path

import pytest

from pytest_vllm_repro import models
from pytest_vllm_repro.support.errors import BadInput


def test_equal_descriptions_are_one_model():
    one, other = models.llama(hidden_size=128, head_dim=32), models.llama(head_dim=32, hidden_size=128)
    assert len({one, other, models.GeneratedModel(one.config)}) == 1
    assert one.name == other.name != models.llama().name


def test_a_description_cannot_be_changed_afterwards():
    quantization = models.mxfp4("lm_head")
    model = models.llama(quantization_config=quantization)
    quantization.clear()
    model.config.clear()
    assert model.config["quantization_config"]["config_groups"]["group_0"]["targets"] == ["lm_head"]


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (models.llama(vocab_size=259), 259),
        (models.qwen3_next(), 512),
        (models.qwen3_5_moe(vocab_size=900), 900),
    ],
)
def test_every_id_has_one_token(model, size, tmp_path):
    model.write(tmp_path / "new")
    vocabulary = json.loads((tmp_path / "new/tokenizer.json").read_text())["model"]["vocab"]
    assert list(vocabulary.values()) == list(range(size))
    assert (vocabulary["a"], vocabulary["Ġ"], vocabulary["Ċ"]) == (ord("a"), ord(" "), ord("\n"))
    assert json.loads((tmp_path / "new/config.json").read_text()) == model.config


def test_the_special_tokens_are_those_that_the_config_names(tmp_path):
    models.llama().write(tmp_path)
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert vocabulary[settings["eos_token"]] == models.llama().config["eos_token_id"]


def test_default_flags_fit_the_model():
    assert models.llama(max_position_embeddings=128).flags["max_model_len"] == 128
    assert "language_model_only" not in models.gpt_oss().flags
    assert models.qwen3_5_moe().flags["language_model_only"] is True


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({"vocab_size": 100}, "at least 259"),
        ({"where": Path()}, "plain JSON"),
        ({"model_type": None}, "model_type"),
    ],
)
def test_a_bad_description_says_what_to_change(config, advice):
    with pytest.raises(BadInput, match=advice):
        models.llama(**config)
