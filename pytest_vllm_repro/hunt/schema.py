"""Values at the edges of what an OpenAPI schema allows. Nothing here knows a field's meaning."""

from collections.abc import Iterator
from typing import Any

from pytest_vllm_repro.hunt.subjects import BLOCK, CONTEXT, VOCABULARY

Schema = dict[str, Any]

_INTEGERS = (
    1,
    2,
    0,
    -1,
    7,
    *(edge + off for edge in (BLOCK, CONTEXT, VOCABULARY) for off in (-1, 0)),
    2**31,
    2**63,
)
_NUMBERS = (0.5, 1.0, 0.0, -1.0, 2.0, 1e-30, 1e30)
# None of these is an address or a path, so no request makes the engine fetch or write anything.
_TEXTS = ("a", "", " ", "\n", "{", "\x00", "é😀", "a" * (CONTEXT - 1), "a" * CONTEXT)
_KEYS = ("0", "-1", str(VOCABULARY), "a")
_TYPES = ("boolean", "integer", "string", "null", "array", "object", "a")
_ONE_OF_EACH_TYPE: tuple[Any, ...] = ("a", 1, [], ["a"], {"a": 1})
_DEEPEST = 5


def wrong_types() -> tuple[Any, ...]:
    return _ONE_OF_EACH_TYPE


def _free_objects() -> Iterator[Schema]:
    """Where any object will do, an API mostly wants a JSON schema. Some of these are not valid ones."""
    yield from ({"type": name} for name in _TYPES)
    yield {}
    for kind, keyword in (
        ("array", "items"),
        ("object", "properties"),
        ("object", "required"),
        ("string", "enum"),
    ):
        inner = {"type": "string"}
        yield from ({"type": kind, keyword: value} for value in (inner, [inner], {"a": inner}, []))


class OpenApi:
    def __init__(self, document: Schema) -> None:
        self._document = document

    def fields_by_route(self) -> dict[str, Schema]:
        """Return the fields of each route that takes JSON. Of several kinds of body, the first counts."""
        routes = {}
        for path, methods in self._document["paths"].items():
            content = methods.get("post", {}).get("requestBody", {}).get("content", {})
            if body := content.get("application/json", {}).get("schema"):
                routes[path] = next(self._alternatives(body)).get("properties", {})
        return routes

    def _alternatives(self, schema: Schema) -> Iterator[Schema]:
        if reference := schema.get("$ref"):
            yield from self._alternatives(
                self._document["components"]["schemas"][reference.rpartition("/")[2]]
            )
        elif choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            for choice in choices:
                yield from self._alternatives(choice)
        else:
            yield schema

    def values(self, schema: Schema, depth: int = 0) -> Iterator[tuple[str, Any]]:
        """Yield values, each with the inner field that it varies, as `.name`. The plainest comes first."""
        for alternative in self._alternatives(schema) if depth < _DEEPEST else ():
            if alternative.get("properties"):
                yield from self._objects(alternative, depth + 1)
            elif alternative.get("type") == "array":
                items = [*self.values(alternative.get("items") or {}, depth + 1)]
                yield from ((inner, [item]) for inner, item in items)
                yield from (("", [item for _, item in items[:1]] * count) for count in (0, 2))
            elif isinstance(entry := alternative.get("additionalProperties"), dict) and entry:
                entries = [value for _, value in self.values(entry, depth + 1)]
                yield from (("", {key: value}) for key in _KEYS for value in entries[:1])
                yield from (("", {_KEYS[0]: value}) for value in entries[1:])
            else:
                yield from (("", value) for value in _plain_values(alternative))

    def _objects(self, schema: Schema, depth: int) -> Iterator[tuple[str, Any]]:
        fields = schema["properties"]
        usual = {
            name: next(self.values(fields[name], depth), ("", None))[1] for name in schema.get("required", ())
        }
        yield "", usual
        for name, field in fields.items():
            yield from (
                (f".{name}{inner}", usual | {name: value}) for inner, value in self.values(field, depth)
            )


def _plain_values(schema: Schema) -> list[Any]:
    if "enum" in schema or "const" in schema:
        return list(schema.get("enum") or [schema.get("const")])
    by_type: dict[object, Any] = {
        "boolean": (True, False),
        "integer": _INTEGERS,
        "number": _NUMBERS,
        "string": _TEXTS,
        "object": _free_objects(),
        "null": (),
    }
    return list(by_type.get(schema.get("type"), _ONE_OF_EACH_TYPE))
