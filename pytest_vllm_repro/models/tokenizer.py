"""A byte-level tokenizer in Hugging Face's format: one token for each byte of a prompt."""

import itertools
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

_SPECIAL = ("<|pad|>", "<|begin|>", "<|end|>")
PAD_ID, BEGIN_ID, END_ID = range(256, 256 + len(_SPECIAL))
# The config's field for each one's id. Where two share an id, the first has it.
ROLES = {"eos_token_id": _SPECIAL[2], "bos_token_id": _SPECIAL[1], "pad_token_id": _SPECIAL[0]}
SMALLEST_VOCABULARY = 256 + len(_SPECIAL)

_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# Makes a second token for the same text. The decoder drops it, with the number after it.
_AGAIN = "\ue000"


def vocabulary(
    added: Iterable[str], said: Iterable[str] = (), fixed: Mapping[str, int] = {}
) -> dict[str, int]:
    """Return the ids of the bytes, the added tokens and each piece of `said`. Those in `fixed` are given."""
    texts = [text for text in [*map(_spell_byte, range(256)), *_SPECIAL, *added] if text not in fixed]
    ids = dict(zip(texts, _unused(fixed), strict=False)) | dict(fixed)
    for piece in said:
        spelled = "".join(map(_spell_byte, piece.encode()))
        ids[f"{spelled}{_AGAIN}{len(ids)}" if spelled in ids else spelled] = len(ids)
    return ids


def files(
    vocab_size: int, added: Mapping[str, bool], said: Sequence[str], fixed: Mapping[str, int]
) -> dict[str, Any]:
    """Return the tokenizer's files by name. `added` says whether each token is special."""
    ids = vocabulary(added, said, fixed)
    words = (word for word in _filler_words() if word not in ids)
    ids |= dict(zip(words, itertools.takewhile(vocab_size.__gt__, _unused(ids)), strict=False))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    drop_again = {"type": "Replace", "pattern": {"Regex": rf"{_AGAIN}\d+"}, "content": ""}
    exact = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": special, **exact}
            for token, special in {**dict.fromkeys(_SPECIAL, True), **added}.items()
        ],
        "pre_tokenizer": byte_level,
        "decoder": {"type": "Sequence", "decoders": [drop_again, byte_level]} if said else byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": []},
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": _SPECIAL[0],
        "bos_token": _SPECIAL[1],
        "eos_token": _SPECIAL[2],
        "chat_template": _CHAT_TEMPLATE,
    }
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}


def _unused(ids: Mapping[str, int]) -> Iterator[int]:
    return itertools.filterfalse(set(ids.values()).__contains__, itertools.count())


_UNPRINTABLE = [*range(33), *range(127, 161), 173]


def _spell_byte(byte: int) -> str:
    """Byte-level vocabularies spell the unprintable bytes with the characters from U+0100 on."""
    return chr(256 + _UNPRINTABLE.index(byte)) if byte in _UNPRINTABLE else chr(byte)


def _filler_words() -> Iterator[str]:
    """Random weights can pick any id, and each must decode to some text."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield _spell_byte(ord(" ")) + "".join(letters)
