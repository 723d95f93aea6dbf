"""A byte-level tokenizer in Hugging Face's format: one token for each byte of a prompt."""

import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path

_SPECIAL = ("<|pad|>", "<|begin|>", "<|end|>")
PAD_ID, BEGIN_ID, END_ID = range(256, 256 + len(_SPECIAL))
SMALLEST_VOCABULARY = 256 + len(_SPECIAL)

_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write(folder: Path, vocab_size: int) -> None:
    tokens = itertools.chain(map(_spell_byte, range(256)), _SPECIAL, _filler_words())
    vocabulary = dict(zip(tokens, range(vocab_size), strict=False))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    exact = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": True, **exact} for token in _SPECIAL
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": _SPECIAL[0],
        "bos_token": _SPECIAL[1],
        "eos_token": _SPECIAL[2],
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


_UNPRINTABLE = [*range(33), *range(127, 161), 173]


def _spell_byte(byte: int) -> str:
    """Byte-level vocabularies spell the unprintable bytes with the characters from U+0100 on."""
    return chr(256 + _UNPRINTABLE.index(byte)) if byte in _UNPRINTABLE else chr(byte)


def _filler_words() -> Iterator[str]:
    """Random weights can pick any id, and each must decode to some text."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield _spell_byte(ord(" ")) + "".join(letters)
