"""What `vllm-repro doctor` says of simulated cards, compilers and the CUDA toolkit."""

import json

import pytest

from pytest_vllm_repro.builds import toolkit
from pytest_vllm_repro.cli.doctor import doctor
from tests.builds.conftest import install, upstream  # noqa: F401 (a fixture)
from tests.driver_standins import GpuHost

pytestmark = pytest.mark.usefixtures("own_host")


def test_it_lists_the_cards_with_their_cases_and_names_a_missing_compiler(capsys, monkeypatch, tmp_path):
    doctor()
    lines = pytest.LineMatcher(capsys.readouterr().out.splitlines())
    lines.fnmatch_lines(["  gb10 *NVIDIA GB10 (12.1, *GiB)", "  ray-pp-layer-keyerror *", "* simulated: *x*"])

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    doctor(as_json=True)
    report = json.loads(capsys.readouterr().out)
    cases = {card["card"]: card["cases"] for card in report["simulated_cards"]}
    assert cases["a30"]["ray-pp-layer-keyerror"].endswith("xa30")
    assert "block-fp8-sm120-unaligned" in cases["gb10"].keys() - cases["t4"].keys()
    assert cases["t4"].keys() - cases["gb10"].keys() == {"flashinfer-prefill-on-turing"}
    assert any("C compiler" in problem for problem in report["problems"])


def test_it_says_beforehand_what_would_block_a_real_card(upstream, capsys, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("PYTEST_VLLM_REPRO_VARIANT", "cuda")
    upstream.publish("flashinfer-python", "0.6.4")
    settings = {"vllm/envs.py": 'VLLM_MAIN_CUDA_VERSION: str = "13.2"'}
    upstream.publish("vllm", "0.35.0", requires=["flashinfer-python"], files=settings)
    install("0.35.0")
    GpuHost("H100", tmp_path / "host").activate(monkeypatch)
    monkeypatch.setattr(toolkit, "_toolkit_at", lambda home, **_: None)

    doctor()

    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        [
            "  nvcc is not installed*",
            "  0.35.0 is built with CUDA 13.2 and the driver runs 13.0*Update the NVIDIA driver*",
            "  0.35.0 cannot compile FlashInfer's kernels: neither it nor this host has nvcc*",
        ]
    )
