"""What `--reproduce` chooses before it starts an engine."""

import json
from pathlib import Path

import pytest
from packaging.version import Version

from pytest_vllm_repro import Crash, models
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.triage import setting
from pytest_vllm_repro.triage.answer import TriageAnswer
from pytest_vllm_repro.triage.attempts import attempts, text_only
from pytest_vllm_repro.triage.draft import draft_case
from pytest_vllm_repro.triage.inputs import read_logs
from pytest_vllm_repro.triage.releases import ReleaseSearch
from pytest_vllm_repro.triage.reproduce import Reproducer
from pytest_vllm_repro.triage.traffic import with_traffic
from tests.logs import samples
from tests.logs.samples import read_text
from tests.triage.test_new_case import CRASH, args

RELEASES = [parse_spec(version, simulated=True) for version in ("0.16.0", "0.17.0", "0.17.1", "0.18.0")]
LLAMA = "Resolved architecture: LlamaForCausalLM\n"


def draft(text, source=None):
    return draft_case(read_text(text), Path("test_x.py"), source, must_be_generated=True)


@pytest.fixture
def installed(monkeypatch):
    labels = []
    monkeypatch.setattr(setting, "list_releases", lambda spec: RELEASES)
    monkeypatch.setattr(setting, "is_installed", lambda spec: spec.label in labels)
    return labels


def test_small_launches_come_first_and_the_logs_own_last():
    sizes = {"tensor_parallel_size": 4, "pipeline_parallel_size": 4, "distributed_executor_backend": "ray"}
    scenario = draft(args(max_model_len=900, **sizes) + LLAMA + CRASH).scenario
    tried = list(attempts(scenario, gpu_fault=False).values())
    assert [(attempt.nodes, attempt.launch.env.get("VLLM_RAY_BUNDLE_INDICES")) for attempt in tried] == [
        (2, "1,0"),
        (2, "1,0"),
        (4, "3,2,1,0"),
        (4, None),
    ]
    assert tried[0].launch.flags == {"distributed_executor_backend": "ray", "pipeline_parallel_size": 2}
    assert tried[-1] == scenario


def test_a_launch_that_is_small_already_is_tried_once():
    assert len(attempts(draft(args(seed=1) + LLAMA + CRASH).scenario, gpu_fault=False)) == 1


@pytest.mark.parametrize(
    ("release", "frames", "is_off"),
    [("0.17", "vllm/a.py", True), ("0.17", "vllm/multimodal/a.py", False), ("0.16", "vllm/a.py", False)],
)
def test_an_encoder_that_the_crash_did_not_touch_is_left_off(tmp_path, release, frames, is_off):
    models.vision().write(tmp_path)
    scenario = text_only(draft(CRASH, str(tmp_path)).scenario, Version(release), frames)
    assert ("language_model_only" in scenario.launch.flags) == is_off


def test_a_gpu_fault_is_known_by_its_step_and_keeps_its_backend():
    inside = ("vllm/model_executor/models/llama.py:forward", "vllm/v1/attention/backends/flashinfer.py:plan")
    error = "RuntimeError: SomeKernel failed with an illegal memory access"
    crash = samples.traceback(error, *samples.CORE_STEP, "vllm/v1/spec_decode/a.py:draft", *inside)
    drafted = draft(LLAMA + samples.core_dies(crash))
    assert drafted.bug.symptom == Crash(match="illegal memory access", frame="draft")
    assert drafted.scenario.launch.flags == {"attention_backend": "FLASHINFER"}
    assert drafted.scenario.launch.env == {"CUDA_LAUNCH_BLOCKING": "1"}


def test_an_open_model_names_the_option_that_supplies_it(tmp_path):
    with pytest.raises(BadInput, match=r"/gone is not on this machine.*--model"):
        draft(args(model="/gone") + CRASH)
    models.llama(num_hidden_layers=80).write(tmp_path)
    assert draft(args(model="/gone") + CRASH, str(tmp_path)).scenario.launch.model == models.like(tmp_path)


def test_a_log_cannot_have_remote_code_run():
    options = {"trust_remote_code": True, "speculative_config": {"model": "org/drafter"}}
    assert "trust_remote_code" not in draft(args(**options) + LLAMA + CRASH).scenario.launch.flags


@pytest.mark.parametrize(
    ("line", "card", "is_the_logs_own"),
    [
        ("GPU 0: NVIDIA GeForce RTX 4090", "rtx4090", True),
        ("Using configs/E=8,device_name=NVIDIA_H100_80GB_HBM3.json", "h100", True),
        ("SymmMemCommunicator: Device capability 12.1 not supported", "gb10", False),
    ],
)
def test_the_card_comes_from_the_log(installed, line, card, is_the_logs_own):
    found = setting.setting_for(read_text(f"{line}\nvllm==0.17.0\n{CRASH}"), None, None)
    assert (found.card.label, found.host_of(2).label, not found.notes) == (card, f"2x{card}", is_the_logs_own)
    assert (found.build.label, found.newest.label) == ("0.17.0", "0.18.0")


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("vllm==0.17.0", "names no card.*--vllm-simulate"),
        ("vllm==0.17.0 on an NVIDIA V100", "V100, has no card file"),
        ("NVIDIA L4", "--vllm=VERSION"),
        ("vllm==0.1.dev12774 on an NVIDIA L4", "--vllm=VERSION"),
        ("Automatically detected platform rocm", "AMD"),
    ],
)
def test_what_the_log_leaves_open_names_its_option(installed, text, option):
    with pytest.raises(BadInput, match=option):
        setting.setting_for(read_text(f"{text}\n{CRASH}"), None, None)


def test_the_nearest_release_stands_in_and_says_so(installed):
    found = setting.setting_for(read_text(f"vllm==0.16.1rc1.dev9 on an NVIDIA L4\n{CRASH}"), None, None)
    assert found.notes == (
        "The log's build, 0.16.1rc1.dev9, cannot be had, so the release 0.17.0 stands in for it.",
    )
    installed += ["0.18.0", "0.17.1"]
    assert setting.nearest_release(Version("0.16.1rc1.dev9"), RELEASES).label == "0.17.1"
    assert setting.nearest_release(Version("0.19.0.dev1"), RELEASES).label == "0.18.0"


def test_a_card_without_a_file_gets_one_of_its_architecture(installed):
    found = setting.setting_for(read_text(f"GPU 0: NVIDIA H800\nvllm==0.17.0\n{CRASH}"), None, None)
    assert found.card.label == "h100"
    assert "H800 has no card file" in found.notes[0]


def test_the_report_runs_as_it_was_made_before_anything_is_shrunk(installed, tmp_path):
    models.llama(num_hidden_layers=80).write(tmp_path)
    flags = {"tensor_parallel_size": 4, "max_model_len": 900}
    reading = read_text(f"GPU 0: NVIDIA H100\nvllm==0.17.0\n{args(**flags)}{CRASH}")
    reproducer = Reproducer(setting.setting_for(reading, None, None), tmp_path, None)
    first, second, *_ = reproducer._drafts(reading, str(tmp_path), Path("test_x.py")).values()
    assert (first.scenario.launch.model, first.scenario.launch.flags) == (models.full_size(tmp_path), flags)
    assert second.scenario.launch.model == models.like(tmp_path)


def test_the_dumped_batch_is_replayed_before_other_sizes():
    dump = (
        "ERROR 03-05 17:47:37 [dump_input.py:79] Dumping scheduler output for model execution: "
        "NewRequestData(prompt_token_ids_len=282,sampling_params=SamplingParams(top_k=5, max_tokens=900),"
        "num_computed_tokens=0), CachedRequestData(num_computed_tokens=[877, 31], num_output_tokens=[4, 5])\n"
    )
    text = LLAMA + dump + samples.core_dies(samples.traceback("KeyError: 7", *samples.CORE_STEP))
    _, dumped, *others = with_traffic(draft(text).scenario, read_text(text).batch).steps
    # The generated model's context is 512 tokens, with the reply.
    assert [len(prompt) for prompt in dumped.body["prompt"]] == [282, 504, 31]
    assert len({prompt[0] for prompt in dumped.body["prompt"]}) == 3
    assert dumped.body["top_k"] == 5
    assert len({len(step.body["prompt"]) for step in others}) > 4


def test_the_drafter_and_the_adapters_of_the_flags_are_generated(tmp_path):
    speculative = {"model": "/models/Llama-EAGLE3", "num_speculative_tokens": 2}
    text = args(speculative_config=speculative, enable_lora=True, lora_modules=["sql=/data/sql"])
    draft(text + LLAMA + CRASH).write(tmp_path / "test_x.py")
    source = (tmp_path / "test_x.py").read_text()
    config = json.loads((tmp_path / "test_x_files/drafter-llama-eagle3/config.json").read_text())
    assert (config["hidden_size"], config["draft_vocab_size"]) == (256, 512)
    assert (tmp_path / "test_x_files/adapter/adapter_model.safetensors").exists()
    assert 'str(HERE) + "/test_x_files/drafter-llama-eagle3"' in source
    assert "/data/sql" not in source


@pytest.mark.parametrize(
    ("verdicts", "tried", "first_without", "undecided"),
    [
        ("cRrrrrccc", [8, 5, 7, 6, 0], 6, []),
        ("rRrrrrrrr", [8, 0], None, []),
        ("Rrrrfcccc", [8, 4, 5, 2, 3], 5, [4]),
    ],
)
def test_other_releases_are_tried_by_halves(verdicts, tried, first_without, undecided):
    records = [{"verdict": {"r": "reproduced", "c": "clean", "f": "failed"}[v]} for v in verdicts.lower()]
    reported, order = verdicts.index("R"), []
    search = ReleaseSearch(list(verdicts), {reported: records[reported]})
    while (place := search.next(reported)) is not None:
        order.append(place)
        search.tried[place] = records[place]
    assert (order, search.first_without(), [*search.between()]) == (tried, first_without, undecided)


@pytest.mark.parametrize(
    ("version", "between"), [("0.17.1.dev5+gabcdef1", [2]), ("0.18.1.dev5", []), ("0.1.dev9", [])]
)
def test_a_nightlys_bug_is_not_called_fixed_by_a_release_that_is_older_or_untried(version, between):
    search = ReleaseSearch(RELEASES)
    search.begin({"build": {"version": version, "release": False}, "verdict": "reproduced"})
    search.tried[3] = {"verdict": "clean"}
    assert ([*search.between()], search.first_without()) == (between, 3 if between else None)


def test_the_next_step_is_the_command_with_what_the_report_lacks(tmp_path):
    (tmp_path / "my log").write_text(f"GPU 0: NVIDIA L4\n{LLAMA}{CRASH}")
    answer = TriageAnswer(read_logs(str(tmp_path / "my log")), named="my log")
    assert "Run:      vllm-repro triage 'my log' --reproduce --vllm=VERSION" in str(answer).splitlines()
