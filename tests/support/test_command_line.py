import shlex

import pytest

from pytest_vllm_repro.scenario.launch import describe_launch
from pytest_vllm_repro.scenario.sizes import device_count
from pytest_vllm_repro.support.command_line import read_options, write_options

# `tests/real/test_command_line.py` gives the same lines to vLLM's own parser.
LINES = {
    "-tp 2 -pp=2 -n2 -qfp8": {
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": 2,
        "nnodes": 2,
        "quantization": "fp8",
    },
    "--tensor-parallel 2 --max_model_len=64": {"tensor_parallel_size": 2, "max_model_len": 64},
    "--served-model-name a --served-model-name 3.10 b": {"served_model_name": ["3.10", "b"]},
    "--enforce-eager --no-enforce-eager --seed -1": {"enforce_eager": False, "seed": -1},
    "-O 1 --revision 0123": {"optimization_level": 1, "revision": "0123"},
    "--disable-access-log-for-endpoints /a,/b": {"disable_access_log_for_endpoints": "/a,/b"},
    """-sc.method ngram --speculative-config '{"model": "x"}'""": {"speculative_config": {"method": "ngram"}},
    "--hf-overrides.a.b_c=1 --hf-overrides.d+ x,y": {"hf_overrides": {"a": {"b_c": 1}, "d": ["x", "y"]}},
    """--middleware a.b --middleware c.d --allowed-origins '["x"]'""": {
        "middleware": ["a.b", "c.d"],
        "allowed_origins": ["x"],
    },
    "--chat-template '-a b' --response-role=-x": {"chat_template": "-a b", "response_role": "-x"},
}


@pytest.mark.parametrize(("line", "options"), LINES.items())
def test_a_line_is_read_and_written(line, options):
    assert read_options(["org/m", *shlex.split(line)]) == {"model": "org/m", **options}
    assert read_options(write_options(options), has_model=True) == options


def test_the_model_can_follow_a_switch_or_a_value():
    assert read_options(["--numa-bind", "org/m"]) == {"numa_bind": True, "model": "org/m"}
    assert read_options(["--seed", "1", "org/m"]) == {"seed": 1, "model": "org/m"}


def test_a_launch_knows_its_options_however_they_were_given(tmp_path):
    (tmp_path / "c.yaml").write_text("tensor-parallel-size: 8\npipeline_parallel_size: 3")
    launch = describe_launch("m", "-tp", 2, "-dp=2", "--seed", 1, seed=2, config=tmp_path / "c.yaml")
    assert device_count(launch.options) == 12
    assert (launch.value("data_parallel_size"), launch.value("seed")) == ("2", "2")
    assert launch.inlined().options == {
        name: value for name, value in launch.options.items() if name != "config"
    }
