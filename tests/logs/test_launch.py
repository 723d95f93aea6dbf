import json

import pytest

from tests.logs import samples
from tests.logs.mangling import MANGLES
from tests.logs.samples import read_text

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
OPTIONS = {"tensor_parallel_size": 2, "speculative_config": NGRAM, "enable_prefix_caching": False}
FLAGS = f"-tp 2 --speculative-config '{json.dumps(NGRAM)}' --no-enable-prefix-caching"


def info(text):
    return samples.logged(samples.API, "INFO", "utils.py:1", text)


@pytest.mark.parametrize(
    "command",
    [
        f"$ VLLM_X=1 vllm serve org/tiny {FLAGS} > log 2>&1 &",
        f"export VLLM_X=1\npython3 -m vllm.entrypoints.openai.api_server --model=org/tiny {FLAGS}"
        " 2>&1 | tee log",
        f"docker run --rm --gpus all -e VLLM_X=1 -p 80:80 \\\n  vllm/vllm-openai:v0.19.0 \\\n"
        f"  org/tiny {FLAGS}",
        f"I ran `VLLM_X=1 vllm serve org/tiny {FLAGS}` and it didn't start.",
        "VLLM_X=1 \\\nvllm serve org/tiny \\\n --tensor_parallel_size=2 --no-enable-prefix-caching\n"
        " --speculative-config.method ngram -sc.num_speculative_tokens=3",
        "VLLM_X=1 vllm serve org/tiny -tp 2 --no-enable-prefix-caching --speculative-config '{\n"
        '  "method": "ngram",\n  "num_speculative_tokens": 3\n}\'',
    ],
)
@pytest.mark.parametrize("mangle", ["crlf", "markdown-escapes", "lost-newlines", "quoted-reply"])
def test_pasted_commands(command, mangle):
    launch = read_text(MANGLES[mangle](f"{command}\n{samples.ENGINE_DEAD}")).launch
    assert (launch.model, launch.options, launch.env) == ("org/tiny", OPTIONS, {"VLLM_X": "1"})


def test_a_command_from_a_forum():
    assert read_text(MANGLES["forum"](f"vllm serve org/tiny {FLAGS}")).options == OPTIONS


def test_a_sentence_is_not_a_command():
    assert (
        read_text("Whenever I run vllm serve it dies.\nusage: vllm serve [model_tag] [options]\n").launch
        is None
    )


def test_shell_expansions_are_reported_not_expanded(monkeypatch):
    monkeypatch.setenv("LEN", "5")
    launch = read_text('vllm serve "$(whoami)" --max-model-len $LEN --seed 1').launch
    assert (launch.model, launch.options) == (None, {"seed": 1})
    assert launch.unreadable == {"model": "$(whoami)", "max_model_len": "$LEN"}


def test_non_default_args_with_config_objects():
    args = (
        "{'model': 'org/tiny', 'kv_transfer_config': KVTransferConfig(kv_connector='Nixl', engine_id='4f', "
        "kv_rank=None), 'compilation_config': {'mode': <CompilationMode.NONE: 0>, 'ops': Counter()}, "
        "'seed': __import__('os').getpid()}"
    )
    launch = read_text(info(f"non-default args: {args}")).launch
    assert launch.options == {
        "kv_transfer_config": {"kv_connector": "Nixl"},
        "compilation_config": {"mode": 0},
    }
    assert list(launch.unreadable) == ["seed"]


def test_a_value_that_was_cut_off_is_left_out():
    launch = read_text(info("non-default args: {'model': 'org/tiny', 'seed': 1, 'max_model_len': 40")).launch
    assert (launch.options, launch.complete) == ({"seed": 1}, False)


def test_a_config_dump_gives_what_differs_from_the_defaults():
    reading = read_text(
        info(
            "Initializing a V1 LLM engine (v0.16.1rc1.dev206+g097eb544e) with config: model='/m', "
            "speculative_config=SpeculativeConfig(method='mtp', model='/m', num_spec_tokens=3), "
            "dtype=torch.float16, max_seq_len=64, load_format=LoadFormat.AUTO, tensor_parallel_size=1, "
            "enforce_eager=True, device_config=cuda, seed=0, compilation_config={'level': None}"
        )
    )
    assert (reading.version, reading.model, reading.platform) == ("0.16.1rc1.dev206+g097eb544e", "/m", "cuda")
    assert reading.options == {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 3},
        "dtype": "float16",
        "max_model_len": 64,
        "enforce_eager": True,
    }


@pytest.mark.parametrize(
    ("text", "version"),
    [
        (info("vLLM API server version 0.6.4.post1"), "0.6.4.post1"),
        (
            "vLLM Version                 : 0.23.1rc1.dev245+g9037498c2 (git sha",
            "0.23.1rc1.dev245+g9037498c2",
        ),
        ("We're on vllm==0.19.0.", "0.19.0"),
        ("- vLLM: `v0.21.1`", "0.21.1"),
        ("vllm-0.21.1-cp38-abi3.whl", "0.21.1"),
        ("dies since vllm0.21.1", "0.21.1"),
        ("docker run vllm/vllm-openai:v0.8.5 --model org/tiny", "0.8.5"),
        ("It worked fine on vLLM 0.18.0 but dies on vLLM 0.19.0.", "0.19.0"),
        ("vllm 0.18.0 works; the nightly does not.", None),
        (f"It worked on vLLM 0.18.0.\n{samples.BANNER}", "0.19.0"),
        (info("vLLM is using nccl==2.27.5") + info("This is the default since vLLM 0.21.0"), None),
    ],
)
def test_versions(text, version):
    assert read_text(text).version == version


def test_a_command_goes_on_across_the_empty_lines_that_a_forum_adds():
    reading = read_text("vllm serve \\\n\n  org/tiny \\\n\n  -tp=2\n")
    assert (reading.model, reading.options) == ("org/tiny", {"tensor_parallel_size": 2})


def test_an_option_that_an_error_names_is_not_one_that_was_given():
    refusal = "vllm serve: error: argument --hf-overrides: Value {a cannot be converted to <function loads>."
    assert read_text(refusal).options == {}
    assert read_text("With --block-size 8 I get this error: bad --max-num-seqs 0").options == {
        "block_size": 8
    }
