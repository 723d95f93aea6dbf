import subprocess
import sys

MIRROR = "http://127.0.0.1:9/simple"


def test_a_mirror_is_found_whatever_the_locale(tmp_path):
    (tmp_path / "pip.conf").write_text(f"# Zürich\n[install]\nindex-url = {MIRROR}\n", encoding="utf-8")
    (tmp_path / "uv.toml").write_text(f'# Zürich\nindex-url = "{MIRROR}"\n', encoding="utf-8")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PIP_CONFIG_FILE": "pip.conf", "UV_CONFIG_FILE": "uv.toml"}
    code = "from pytest_vllm_repro.builds.index import *; print(pip_default_index(), uv_default_index())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True)
    assert printed.split() == [MIRROR, MIRROR]
