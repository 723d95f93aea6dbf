from pathlib import Path

import pytest

from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import parse_yaml, read_json, read_text, read_toml


def read_yaml(path):
    return parse_yaml(read_text(path), path)


def doubling(first, levels):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(levels))


PAST_A_LIMIT = {
    "deep JSON": (read_json, "[" * 100_000, "nested more than 100"),
    "JSON that parses, but is deep": (read_json, "[" * 150 + "]" * 150, "nested more than 100"),
    "wide JSON": (read_json, "[" + "[]," * 300_000 + "1]", "over 200,000 values"),
    "deep TOML": (read_toml, "a=" + "[" * 5000, "nested more than 100"),
    "a long TOML key": (read_toml, "a." * 20_000 + "a=1", "nested more than 100"),
    "large TOML": (read_toml, "#" * 70_000, "larger than 64 KiB"),
    "deep YAML": (read_yaml, "[" * 100_000, "nested more than 100"),
    "YAML that aliases make wide": (read_yaml, doubling("x", 40), "over 40,000 values"),
    "YAML that aliases make long": (read_yaml, doubling("x" * 100_000, 10), "10 MiB with its aliases"),
    "YAML that aliases make deep": (read_yaml, doubling("x", 200).replace(", *a", ", a"), "nested more"),
    "YAML that holds itself": (read_yaml, "&a [*a]", "over 40,000 values"),
}


@pytest.mark.parametrize(("read", "text", "message"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(tmp_path, read, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(BadInput, match=message):
        read(tmp_path / "file")


def test_a_device_without_end_is_refused():
    with pytest.raises(BadInput, match="larger than 10 MiB"):
        read_text(Path("/dev/zero"))


def test_commas_in_text_are_no_values(tmp_path):
    (tmp_path / "file").write_text(f'["{"," * 300_000}"]', encoding="utf-16")
    assert read_json(tmp_path / "file") == ["," * 300_000]


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "file").write_bytes("a: 1\nb: naïve\n".encode("cp1252"))
    with pytest.raises(BadInput, match=r"another encoding than UTF-8.*line 2"):
        read_text(tmp_path / "file")
