"""A JSON schema in the form that servers can enforce. The answer is still checked locally."""

from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from rejelly_nb.core.values.json import dumps
from rejelly_nb.models.presets import RANGE_KEYWORDS

_STRUCTURE = frozenset({"type", "enum", "const", "title", "description"})
_CONSTRAINTS = RANGE_KEYWORDS | {"pattern"}
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_IMPLIED = frozenset({"required", "additionalProperties", "discriminator"})
_INEXPRESSIBLE = frozenset({"prefixItems", "patternProperties", "allOf", "not", "if"})


class _NotStrictError(Exception):
    """Strict mode would rule out valid answers, as it would for an open dict."""


@lru_cache(maxsize=512)
def enforceable(schema_json: bytes, refused: frozenset[str]) -> dict[str, Any]:
    """The `name`, `schema` and `strict` of a response format."""
    schema = from_json(schema_json)
    try:
        return {"name": "answer", "schema": _strict(schema, refused), "strict": True}
    except _NotStrictError:
        return {"name": "answer", "schema": schema, "strict": False}


def _strict(node: Any, refused: frozenset[str]) -> dict[str, Any]:
    if not isinstance(node, dict) or _is_open(node):
        raise _NotStrictError
    if "$ref" in node:
        reference = {"$ref": node["$ref"]}
        if "description" in node:  # a `$ref` may have no siblings
            return {"anyOf": [reference], "description": node["description"]}
        return reference
    strict: dict[str, Any] = {}
    described = []
    for key, value in node.items():
        if key in ("properties", "$defs"):
            strict[key] = {name: _strict(child, refused) for name, child in value.items()}
        elif key in ("anyOf", "oneOf"):
            strict["anyOf"] = [_strict(child, refused) for child in value]
        elif key == "items":
            strict[key] = _strict(value, refused)
        elif _is_enforced(key, value) and key not in refused:
            strict[key] = value
        elif key not in _IMPLIED:
            described.append(f"{key}: {dumps(value).decode()}")
    if "properties" in strict:
        strict |= {"required": list(strict["properties"]), "additionalProperties": False}
    if described:
        strict["description"] = f"{node.get('description', '')} ({', '.join(described)})".lstrip()
    return strict


def _is_enforced(key: str, value: Any) -> bool:
    return key in _STRUCTURE or key in _CONSTRAINTS or (key == "format" and value in _FORMATS)


def _is_open(node: dict[str, Any]) -> bool:
    if node.get("type") == "object":
        return "properties" not in node or node.get("additionalProperties", False) is not False
    untyped = node.keys().isdisjoint(("type", "$ref", "anyOf", "oneOf", "enum", "const"))
    return untyped or not _INEXPRESSIBLE.isdisjoint(node)
