"""The type of an answer: its JSON schema, and reading a reply as that type."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from rejelly_nb.core.llm.find_json import json_candidates
from rejelly_nb.core.values.functions import cached_by_spelling
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.errors import InvalidSchemaError

WRAPPER_KEY = "value"
_MAX_FAULTS = 20


def describe_faults(error: ValidationError) -> list[str]:
    faults = error.errors(include_url=False, include_input=False, include_context=False)
    lines = [
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" if fault["loc"] else fault["msg"]
        for fault in faults[:_MAX_FAULTS]
    ]
    if len(faults) > _MAX_FAULTS:
        lines.append(f"and {len(faults) - _MAX_FAULTS} more")
    return lines


@dataclass(slots=True)
class Validation:
    """The verdict on a reply. On failure, `data` is as much of it as could be read."""

    data: Any = None
    issues: tuple[str, ...] = ()
    failure_type: Literal["parse", "schema", "validator"] | None = None

    @property
    def success(self) -> bool:
        return self.failure_type is None


class AnswerType:
    """An answer's schema and parser.

    Servers need an object at the root, so any other type is asked for as `{"value": …}`.
    """

    def __init__(self, annotation: Any) -> None:
        self.name = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            schema = self.adapter.json_schema()
        except Exception as error:  # pydantic raises many kinds of error for a non-type
            reason = str(error).partition("\n")[0]
            raise InvalidSchemaError(
                f"{annotation!r:.80} is not a type that pydantic can describe: "
                f"{reason}\nPass a type such as a BaseModel, list[str] or int; "
                "the text of a prompt goes in equip_instruction()."
            ) from None
        if list(schema) == ["$defs", "$ref"]:  # a recursive model
            schema = {
                **schema["$defs"][schema["$ref"].rpartition("/")[2]],
                "$defs": schema["$defs"],
            }
        self.wrapped = schema.get("type") != "object"
        self.schema = _wrap(schema) if self.wrapped else schema
        self.digest = digest(dumps(self.schema))

    def unwrap(self, data: Any) -> Any:
        if self.wrapped and isinstance(data, dict) and list(data) == [WRAPPER_KEY]:
            return data[WRAPPER_KEY]
        return data

    def read(self, text: str) -> Validation:
        """Find the JSON in a reply that is of this type."""
        rejected: tuple[int, Validation] | None = None
        for candidate in json_candidates(text):
            verdict = self._validate(candidate)
            if verdict.success:
                return verdict
            if verdict.failure_type == "schema" and (not rejected or len(candidate) > rejected[0]):
                rejected = len(candidate), verdict
        if rejected:
            return rejected[1]
        word = text.strip()
        if self.wrapped and word.replace(" ", "").replace("_", "").replace("-", "").isalnum():
            bare = self._validate(dumps(word).decode())  # the model may have left out the quotes
            if bare.success:
                return bare
        return Validation(None, ("The reply holds no complete, valid JSON.",), "parse")

    def _validate(self, candidate: str) -> Validation:
        try:
            data = from_json(candidate, allow_inf_nan=False)
        except ValueError:
            return Validation(failure_type="parse")
        inner, issues = self.unwrap(data), None
        for reading in (candidate,) if inner is data else (dumps(inner), candidate):
            try:
                return Validation(self.adapter.validate_json(reading))
            except ValidationError as error:
                issues = issues or tuple(describe_faults(error))
        return Validation(inner, issues or (), "schema")


def _wrap(schema: dict[str, Any]) -> dict[str, Any]:
    definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    properties = {WRAPPER_KEY: schema}
    return {"type": "object", "properties": properties, "required": [WRAPPER_KEY], **definitions}


@cached_by_spelling
def answer_type(annotation: Any) -> AnswerType:
    return AnswerType(annotation)
