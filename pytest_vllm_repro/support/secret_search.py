"""Finds credentials in text: by the name that stands before them, or by their own shape."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

Span = tuple[int, int]

_SECRET_NAME = re.compile(
    r"passw(?:or)?d|passphrase|(?:secret|credential)s?(?:_|$)|(?:^|_)(?:pass|pat|creds?|jwt|sas|dsn|bearer)$"
    r"|_pwd?$|(?:^|_)auth(?:orization|entication)?$|(?:^|_)cookies?$|conn(?:ection)?_?str(?:ing)?$"
    r"|(?:api|access|secret|private|license|account)_?keys?(?:_id)?(?:_\d+)?$|_key(?:_\d+)?$|.token(?:_\d+)?$"
    r"|(?:api|auth|access|bearer)_tokens$|_signature$"
)
# These name a model's token, a place in a table, or where a secret is kept.
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:bos|eos|eot|pad|unk|sep|cls|mask|per|first|last|next|from|batched|start|end|stop|special|image"
    r"|video|audio|draft|decoded|new|max|min|single|bonus|think)_token$"
    r"|(?:^|_)(?:cache|sort|dict|hash|label|topology|public|primary|lookup|dispatch|quant|weight|scale)_key$"
    r"|_(?:file|path|dir|name|ref|mode)$|^allow_credentials$|^(?:no|use|disable|enable|skip)_|(?:ward|tion)_pass$"
)
_DOUBTFUL_NAME = re.compile(
    r"(?i)token(?!izer)|key|secret|pass|pwd|auth|cred|header|cookie|licen[cs]e|webhook"
)
# `token` and `key` are everyday words in replies and model configs, so there the value decides.
_EVERYDAY_NAME = re.compile(r"token|keys?|pwd?|sig(?:nature)?|(?:.*_)?(?:headers|session(?:_id)?)")

# Source code and logs are full of names such as `layer_key`. Only these speak for themselves in free text.
_UNMISTAKABLE_NAME = re.compile(
    r"passw|passphrase|pwd|secret|credential|authorization|cookie|dsn|conn|(?:api|access|private|account)_?key"
    r"|(?:hf|hub|auth|api|access|bearer|session|refresh|sas)_?token"
)
_BETWEEN = (
    r"""(?P<between>["']?,?\s+["']?value["']?: *"""
    r"""|\\*+["']? {0,3}[:=](?![:=]) {0,40}|\\*+["'], ?| +(?=\S))"""
)
# One pattern for each cue, because a search for fixed text is many times faster than one for alternatives.
_NAME_ENDINGS = {
    cue: re.compile(rf"{cue}[\w-]{{0,40}}+{_BETWEEN}")
    for cue in "token key pass pw secret cred auth cookie dsn _pat jwt sas sig conn bearer".split()
}
_NAME_START = re.compile(r"[\w.-]{0,80}")
_QUOTED = re.compile(r"""[bf]?(\\*+["'])((?:(?!\1)(?:\\.|[^\n])){0,4096}+)""")
_BARE = re.compile(r"""[^\s"'\\;&`]{1,4096}""")
_SCHEME = re.compile(r"(?i)(?:basic|bearer|token|digest|negotiate|api-?key) +")
_NEXT_ITEM = re.compile(r", ?")
_NEXT_WORD = re.compile(r" +(?!-)")
_LINE_END = re.compile(r"[ \t\r]*(?:#.*)?$", re.MULTILINE)
_NO_TEXT = re.compile(r"\$[{(A-Z]|[<{*]|\\+[Sdw]|\.\*|REDACTED$")
_NO_VALUE = re.compile(r"(?i)[$(<{\[*]|(?:none|null|true|false|redacted)\b|os\.|[\w.]+[(\[]|[\d.]{0,7}$")
_ORDINARY = re.compile(r"[\s{]|^(?:[/<$]|token_id:|[\d.]+$|[a-z]*+\d{0,3}+(?:[_.][a-z]*+\d{0,3}+)++$)")
_TELLING_START = 200
# Each pattern runs only on text that holds one of its cues, which makes huge logs cheap.
_SHAPES = (
    # `ssh://git@host` names an account that everyone shares. A password may hold `/` and `@`.
    (
        ("://",),
        r"""://(?!git@)([^/\s@'"\\:]{0,200}+(?::(?!\d+[/?]|//)(?:(?!://)[^\s'"\\,]){1,500}?)?)"""
        r"""@(?=[\w\[][^@/\s'"]*+(?!@))""",
    ),
    # A webhook's address is its password.
    (("hook",), r"://[\w./-]{0,80}?hook[\w./-]{0,120}/((?=[\w-]*\d)(?=[\w-]*[A-Z])[\w-]{20,})"),
    (("@tcp(",), r"\w:([^\s:]{1,200})@tcp\("),
    (("?",), r"""(?i)[?&](?:[\w-]{0,40}(?:token|key|signature|sig|secret|credential)|code)=([^&#\s'"\\]+)"""),
    (("Bearer ", "bearer "), r"[Bb]earer ((?![a-z]+\b)[\w.~+/=-]{6,})"),
    (("Basic ",), r"Basic ((?=[A-Za-z]*+[\d+/=])[A-Za-z\d+/=]{12,})"),
    ((" -u ", " --user "), r""" (?:-u|--user) ["']?[\w.@-]+:(?![\d$])([^\s'"\\]{6,})"""),
    (("PRIVATE KEY-",), r"-BEGIN [A-Z ]{0,20}PRIVATE KEY-+((?:[\w+/=\s]|\\+[nr]){40,}+)"),
    (("hf_",), r"\b(hf_[A-Za-z\d]{20,})"),
    (("ghp_", "ghs_", "gho_", "ghu_", "github_pat_"), r"\b((?:gh[psou]_|github_pat_)\w{20,})"),
    (("sk-", "glpat-", "nvapi-", "xoxb-", "xoxp-"), r"(?<![\w-])((?:sk|glpat|nvapi|xox[bp])-[\w-]{20,})"),
    (("AKIA", "ASIA"), r"\b(A[KS]IA[A-Z\d]{16})\b"),
    (("eyJ",), r"(?<![\w-])(eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]{8,})"),
)
_SHAPE_PATTERNS = [(cues, re.compile(pattern)) for cues, pattern in _SHAPES]


@lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z\d])(?=[A-Z][a-z])", "_", name[-200:]).lower().strip("_")


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether an environment variable, flag, header or field of this name holds a credential."""
    words = _snake_case(name)
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


@lru_cache(maxsize=4096)
def is_everyday_name(name: str) -> bool:
    """Return whether a field of this name holds a credential in some places, and ordinary data in others."""
    return bool(_EVERYDAY_NAME.fullmatch(_snake_case(name.rpartition(".")[2])))


def may_name_secret(name: str) -> bool:
    return bool(_DOUBTFUL_NAME.search(name)) or is_secret_name(name)


def looks_random(value: str) -> bool:
    """Return whether `value` is one word, but no ordinary word, identifier, number, path or token."""
    if len(value) < 8 or _ORDINARY.search(value):
        return False
    value = value[:_TELLING_START]
    in_words = sum(map(len, re.findall(r"[A-Z](?=[a-z]*[aeiouy])[a-z]{2,}", value)))
    is_camel_case = re.fullmatch(r"[a-z]*+(?:[A-Z][a-z]++\d*+)++", value) and in_words >= 0.6 * len(value)
    is_mixed = re.search(r"\d", value) or len(re.findall(r"[a-z][A-Z]|[A-Z]{2}[a-z]", value)) > 2
    return bool(is_mixed) and not is_camel_case


def secrets_in(text: str, most: int | None = None) -> list[Span]:
    """Return where the credentials stand, in order. Replacing them leaves JSON and shell text valid.

    With `most`, the search ends after that many places of each kind.
    """
    lower = text.encode("ascii", "replace").lower().decode()  # Every character keeps its place.
    spans: list[Span] = []
    for cue, pattern in _NAME_ENDINGS.items():
        for name, found in islice(_names(pattern.finditer(lower), text), most) if cue in lower else ():
            spans += _values_after(name, found, text)
    for cues, pattern in _SHAPE_PATTERNS:
        if any(cue in text for cue in cues):
            spans += (found.span(1) for found in islice(pattern.finditer(text), most))
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


def _names(endings: Iterator[re.Match[str]], text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Yield each whole name that can be a credential's, with the match of its ending."""
    for found in endings:
        before = _NAME_START.match(text[max(found.start() - 80, 0) : found.start()][::-1])
        name = (before[0][::-1] if before else "") + text[found.start() : found.start("between")]
        if is_secret_name(name) or is_everyday_name(name):
            yield name, found


def _values_after(name: str, found: re.Match[str], text: str) -> Iterator[Span]:
    """Yield the secret values that follow one name: one, or the items of a list, or an option's words."""
    between, position = found["between"], found.end()
    is_flag, is_item = name.startswith("--"), between.rstrip().endswith(",")
    if is_item and not is_flag:
        return
    is_variable = name.isupper() and not between.startswith(" ")
    is_sure = is_secret_name(name) and (
        is_flag or is_variable or _UNMISTAKABLE_NAME.search(_snake_case(name))
    )
    # In a sentence, as in "bad token abc123xyz", only the value can tell.
    is_sure = is_sure and (is_flag or not between.isspace())
    is_list = text.startswith("[", position) and not between.isspace()
    gap = _NEXT_ITEM if is_list or is_item else _NEXT_WORD if is_flag and between.isspace() else None
    position += is_list
    is_first = True
    while value := _QUOTED.match(text, position) or _BARE.match(text, position):
        if is_quoted := value.re is _QUOTED:
            if not _opens_value(value, between):
                return
            (start, end), position = value.span(2), value.end() + len(value[1])
        else:
            (start, end), position = value.span(), value.end()
        if scheme := _SCHEME.match(text, start):
            start = scheme.end()
            end = end if is_quoted or not (rest := _BARE.match(text, start)) else rest.end()
        word = text[start:end] if is_quoted else text[start:end].rstrip(",)]}.")
        end = start + len(word)
        is_json_number = not is_quoted and '"' in between and re.fullmatch(r"[\d.eE+-]+", word)
        if word.startswith("--") or is_json_number:
            return
        if not (_NO_TEXT if is_quoted else _NO_VALUE).match(word):
            is_stated = is_quoted or scheme or (is_first and _is_assigned(name, between, text, end))
            if not (looks_random(word) or (is_sure and is_stated)):
                return
            yield start, end
        if not (gap and (passed := gap.match(text, position))):
            return
        position, is_first = passed.end(), False


def _opens_value(value: re.Match[str], between: str) -> bool:
    """Tell a value's opening quote from the closing quote of the string that holds the name."""
    is_closed = value.string.startswith(value[1], value.end())
    return not re.match(r"[\s,:)\]}]|$", value[2]) and (is_closed or bool(between.strip(" =:")))


def _is_assigned(name: str, between: str, text: str, end: int) -> bool:
    """Return whether a bare word is the name's value, as in a command or YAML, and not code."""
    if name.startswith("--") or (between == "=" and not text.startswith((",", ")"), end)):
        return True
    is_word = re.fullmatch(r"[^\s.]{6}", text[end - 6 : end])  # A type, such as `str`, is shorter.
    return between.strip() == ":" and bool(is_word and _LINE_END.match(text, end))
