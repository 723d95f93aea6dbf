import json
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_vllm_repro import models
from pytest_vllm_repro.engine.model_checks import UnknownModel, prepare_model
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.models.size import least_weight_bytes
from pytest_vllm_repro.scenario.launch import Launch, describe_launch
from pytest_vllm_repro.simulator.cards import parse_simulated
from pytest_vllm_repro.support.errors import BadInput, Blocked

DENSE = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
    "bos_token_id": 1,
    "eos_token_id": [2, 7],
}
VISION = {
    "model_type": "qwen3_5",
    "text_config": DENSE,
    "vision_config": {"patch_size": 16},
    "image_token_id": 31000,
}
OWN = {"tokenizer.json": "{}", "tokenizer_config.json": '{"a": 1}', "generation_config.json": "{}"}


def written(model, folder):
    model.write(folder)
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_bare_config_is_kept_and_its_tokenizer_has_the_real_size_and_ids(tmp_path):
    files = written(models.full_size(VISION), tmp_path)
    assert json.loads(files["config.json"]) == VISION
    assert files["no-values"] == ""
    ids = json.loads(files["tokenizer.json"])["model"]["vocab"]
    assert sorted(ids.values()) == [*range(32000)]
    assert (ids["<|begin|>"], ids["<|end|>"], ids["<|image_pad|>"]) == (1, 2, 31000)
    assert json.loads(files["preprocessor_config.json"])["size"]["longest_edge"] == 4096 * 4096


def test_a_folder_gives_its_own_files_and_no_weights_also_after_a_scenario(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for name, text in {**OWN, "config.json": json.dumps(DENSE), "model.safetensors": "heavy"}.items():
        (source / name).write_text(text)
    model = models.full_size(source).with_files({"tokenizer_config.json": {"b": 2}})
    stored = Launch.from_json(json.loads(json.dumps(Launch(model).to_json()))).model
    assert stored == model
    files = written(stored, tmp_path / "served")
    assert files.keys() == {*OWN, "config.json", "no-values"}
    assert json.loads(files["tokenizer_config.json"]) == {"a": 1, "b": 2}
    (source / "tokenizer.json").unlink()
    with pytest.raises(BadInput, match=r"no longer has tokenizer\.json"):
        model.write(tmp_path / "again")


def test_keywords_change_a_field_where_it_is():
    source = VISION | {"text_config": DENSE | {"layer_types": ["a", "b"] * 16}}
    config = models.full_size(source, num_hidden_layers=2, quantization_config={"quant_method": "fp8"}).config
    assert config["text_config"]["layer_types"] == ["a", "b"]
    assert config["quantization_config"] == {"quant_method": "fp8"}


def test_only_a_full_size_model_gets_vllms_own_defaults(tmp_path):
    def flags(model, **own):
        cards = parse_simulated("h100").inventory().devices
        words = VllmServe(describe_launch(model, **own)).args(tmp_path, cards, {})
        return {word for word in words if word.startswith("--")} - {"--served-model-name"}

    assert flags(models.full_size(DENSE)) == {"--load-format"}
    assert "--enforce-eager" in flags(models.llama())
    assert "--enforce-eager" not in flags(models.llama(), enforce_eager=False)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files = {**OWN, "config.json": json.dumps(DENSE), "model.safetensors": "heavy"}
        name = self.path.split("/", 5)[-1]
        self.server.asked.append(name)
        body, status, error = files.get(name, ""), 200, ""
        if "/gated/" in self.path and "Authorization" not in self.headers:
            body, status, error = "", 401, "GatedRepo"
        elif name not in files:
            status, error = 404, "EntryNotFound"
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": "a" * 40, "ETag": sha1(name.encode()).hexdigest()}
        for header, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(header, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD().encode())

    def log_message(self, *_):
        pass


def test_the_hub_gives_the_small_files_and_a_gated_name_needs_a_token(tmp_path):
    code = "from pytest_vllm_repro import models; print(*models.full_size('org/gated').own_files.names)"
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.asked = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        refused, given = (
            subprocess.run([sys.executable, "-c", code], env=env | token, capture_output=True, text=True)
            for token in ({}, {"HF_TOKEN": "made-up"})
        )
        hub.shutdown()
    assert "BadInput: org/gated is gated, and no token is set" in refused.stderr
    assert set(given.stdout.split()) == OWN.keys(), given.stderr
    assert "model.safetensors" not in hub.asked


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "total_ram_gib", lambda: 12)
    tables = {
        "vllm/model_executor/models/registry.py": '"LlamaForCausalLM": ()',
        "vllm/transformers_utils/config.py": 'own="OwnConfig"',
        "transformers/models/auto/modeling_auto.py": '("llama", "LlamaModel")',
    }
    for name, text in tables.items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(text)

    def prepare(config, platform="cuda", **flags):
        build = SimpleNamespace(
            site_packages=tmp_path,
            vllm_site=tmp_path,
            version="0.24.0",
            image=None,
            platform=platform,
            packages={},
        )
        launcher = SimpleNamespace(build=build, extras=None, simulation=platform == "cuda" or None)
        prepare_model(describe_launch(models.full_size(config), **flags), launcher)

    return prepare


def test_a_model_that_cannot_be_served_is_refused_with_the_cause(prepare):
    prepare(DENSE | {"architectures": ["LlamaForSequenceClassification"], "model_type": "own"})
    with pytest.raises(UnknownModel, match=r"0\.24\.0 does not know .*'AlpacaForCausalLM'"):
        prepare(DENSE | {"architectures": ["AlpacaForCausalLM"]})
    with pytest.raises(UnknownModel, match="model_type='lama'"):
        prepare(DENSE | {"model_type": "lama"})
    with pytest.raises(Blocked, match=r"at least 10 GiB of RAM.* has 12 GiB.*--vllm-simulate"):
        prepare(DENSE, "cpu")
    with pytest.raises(BadInput, match="language_model_only"):
        prepare(DENSE | {"vision_config": {"depth": 2}})
    prepare(DENSE | {"vision_config": {"depth": 2}}, language_model_only=True)


def test_the_estimate_of_llama_2_7b_is_low_but_near():
    assert 0.8 < least_weight_bytes(DENSE) / (2 * 6.74e9) < 1
