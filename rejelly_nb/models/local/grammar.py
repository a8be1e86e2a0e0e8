"""The grammar of a reply, in the Lark dialect of llguidance, which the engine enforces."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rejelly_nb.core.llm.options import ToolSpec

CALL_MARK = "@"  # a call is `@name {arguments}`, so its first character tells it from an answer

# Free whitespace lets a small model write blank lines for ever. `lenient` skips the keywords that
# a grammar can't express, such as `uniqueItems`; the answer is validated afterwards in any case.
_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}
_LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[bB]")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf")


def make_grammar(
    tools: Sequence[ToolSpec], schema: dict[str, Any] | None, may_answer: bool
) -> str | None:
    if not tools and not schema:
        return None
    choices = [_call_rule(tool) for tool in tools]
    if may_answer:
        choices.append(_json_rule(schema, whole=True) if schema else f"/[^{CALL_MARK}](?s:.*)/")
    return "start: " + " | ".join(choices)


def _call_rule(tool: ToolSpec) -> str:
    opening = json.dumps(f"{CALL_MARK}{tool['name']} ")
    return f"{opening} {_json_rule(tool['parameters'], whole=False)}"


def _json_rule(schema: dict[str, Any], whole: bool) -> str:
    return "%json " + json.dumps({**_tightened(schema, whole), "x-guidance": _OPTIONS})


def _tightened(schema: Any, whole: bool) -> Any:
    """A copy whose objects take no invented keys, without the patterns that the engine refuses.

    `whole` makes every field required: a model that can't see the schema skips optional ones.
    """
    if isinstance(schema, list):
        return [_tightened(item, whole) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key in copy.keys() & _SCHEMAS_BY_NAME:
        copy[key] = {name: _tightened(item, whole) for name, item in copy[key].items()}
    for key in copy.keys() & _SCHEMAS:
        copy[key] = _tightened(copy[key], whole)
    if "properties" in copy:
        copy.setdefault("additionalProperties", False)
        if whole:
            copy["required"] = list(copy["properties"])
    if _LOOKAROUND.search(copy.get("pattern", "")):
        del copy["pattern"]
    return copy
