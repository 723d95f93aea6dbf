"""What a hunt sends: first each field's values alone, then mixtures of those that the engine accepted."""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st

from pytest_vllm_repro.guest.replay.player import OWN_MODEL
from pytest_vllm_repro.hunt.drawing import draw
from pytest_vllm_repro.hunt.schema import OpenApi, wrong_types
from pytest_vllm_repro.scenario.scenario import Request

# Other routes load adapters, put the engine to sleep or reach other hosts.
INFERENCE_ROUTES = re.compile(r"/v1/(?:chat/)?completions|/v1/(?:responses|messages)|/(?:de)?tokenize")
# What makes the plainest request of a route that has these fields.
_USUAL = {
    "model": OWN_MODEL,
    "prompt": "Hello",
    "input": "Hello",
    "messages": [{"role": "user", "content": "Hello"}],
    "tokens": [1],
    "max_tokens": 8,
    "max_output_tokens": 8,
}
# Unions of many kinds of object would otherwise outnumber all other fields.
_MOST_VALUES = 12
_MOST_INNER_FIELDS = 12
_MOST_FIELDS_AT_ONCE = 12


@dataclass(frozen=True)
class Variation:
    """One departure from a route's plainest request."""

    path: str
    field: str
    """Dotted, if it is inside an object. Empty for the whole body."""
    value: Any
    """The value of the outermost field."""


class Requests:
    def __init__(self, api: OpenApi, seed: int) -> None:
        chance = random.Random(seed)
        self._usual: dict[str, dict[str, Any]] = {}
        self.variations: list[Variation] = []
        for path, fields in api.fields_by_route().items():
            if not INFERENCE_ROUTES.fullmatch(path):
                continue
            self._usual[path] = {name: value for name, value in _USUAL.items() if name in fields}
            self.variations += [Variation(path, "", value) for value in wrong_types()]
            for name, schema in fields.items():
                by_field = defaultdict(list)
                for inner, value in api.values(schema):
                    by_field[name + inner].append(value)
                by_field[name] = _some(by_field[name], 2 * _MOST_VALUES, chance) + _some(
                    wrong_types(), 2, chance
                )
                for field in {name: 0, **dict.fromkeys(_some([*by_field], _MOST_INNER_FIELDS, chance))}:
                    values = by_field[field] if field.count(".") < 2 else _some(by_field[field], 3, chance)
                    self.variations += [Variation(path, field, value) for value in values]
        chance.shuffle(self.variations)

    def request(self, variations: Sequence[Variation], leave_after: int | None = None) -> Request:
        path, changes = (
            variations[0].path,
            {variation.field.partition(".")[0]: variation.value for variation in variations},
        )
        body = changes.get("", self._usual[path] | changes | ({"stream": True} if leave_after else {}))
        return Request(1, path, body, leaves_after=leave_after, checks_promises=not leave_after)

    def mixtures(self, accepted: Collection[int], count: int, key: str) -> list[Request]:
        """`accepted` holds places in `variations`. A field with many values is no likelier than another."""
        by_route: dict[str, dict[str, list[Variation]]] = defaultdict(lambda: defaultdict(list))
        for variation in (self.variations[place] for place in sorted(accepted)):
            by_route[variation.path][variation.field].append(variation)

        @st.composite
        def mixture(draw: st.DrawFn) -> Request:
            fields = by_route[draw(st.sampled_from([path for path in by_route for _ in by_route[path]]))]
            names = st.lists(st.sampled_from([*fields]), min_size=4, max_size=_MOST_FIELDS_AT_ONCE)
            chosen = [draw(st.sampled_from(fields[name])) for name in draw(names)]
            return self.request(chosen, draw(st.sampled_from([None] * 9 + [1])))

        return draw(mixture(), count, key) if by_route else []


def _some(values: Sequence[Any], most: int, chance: random.Random) -> list[Any]:
    return chance.sample(values, min(most, len(values)))


def varied_fields(requests: Iterable[Request]) -> set[str]:
    """Return the fields that differ from the plainest request's, and those directly inside them."""
    fields = set()
    for body in (request.body for request in requests if isinstance(request.body, dict)):
        for name, value in body.items():
            if value != _USUAL.get(name):
                fields |= {name, *(f"{name}.{inner}" for inner in (value if isinstance(value, dict) else ()))}
    return fields
