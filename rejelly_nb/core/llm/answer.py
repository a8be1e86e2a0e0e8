"""The type of an answer: its JSON schema, and reading a reply as that type."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ValidationError
from pydantic_core import from_json

from rejelly_nb.core.llm.find_json import embedded_json, opening_json, opening_number
from rejelly_nb.core.llm.typed import JsonType
from rejelly_nb.core.values.functions import cached_by_spelling
from rejelly_nb.core.values.json import clean_text, digest, dumps, same_json
from rejelly_nb.errors import InvalidSchemaError

WRAPPER_KEY = "value"
_MAX_FAULTS = 20
_NO_JSON = "The reply holds no complete, valid JSON."
_SEVERAL = "The reply holds several different JSON values. Give only the answer."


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
            self._type = JsonType(annotation)
        except Exception as error:  # pydantic raises many kinds of error for a non-type
            reason = str(error).partition("\n")[0]
            raise InvalidSchemaError(
                f"{annotation!r:.80} is not a type that pydantic can describe: "
                f"{reason}\nPass a type such as a BaseModel, list[str] or int; "
                "the text of a prompt goes in equip_instruction()."
            ) from None
        self.adapter, schema = self._type.adapter, self._type.schema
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
        text = clean_text(text)
        verdict = self._validate(text)
        if verdict.failure_type != "parse":
            return verdict
        opening = opening_json(text)
        if opening and (opening[0] == "{" or self.wrapped):
            verdict = self._validate(opening)
            # Even a faulty object is the answer: what follows it may be an example that fits.
            if verdict.failure_type != "parse" or opening[0] == "{":
                return verdict
        found = self._amid_prose(text)
        if found and found.success and self._opens_with_another(text, found.data):
            return Validation(None, (_SEVERAL,), "parse")
        return found or self._bare_word(text.strip())

    def _opens_with_another(self, text: str, answer: Any) -> bool:
        """A bare number above prose is too unsure to be the answer, but it casts doubt on one."""
        number = opening_number(text)
        other = self._validate(number) if number else None
        return bool(other and other.success and other.data != answer)

    def _amid_prose(self, text: str) -> Validation | None:
        """The one value that fits. If none does, the faults of the longest."""
        accepted: tuple[Any, Validation] | None = None
        rejected: Validation | None = None
        for candidate in sorted(embedded_json(text), key=len, reverse=True):
            verdict = self._validate(candidate)
            if verdict.success:
                data = self.unwrap(from_json(candidate))
                if accepted and not same_json(data, accepted[0]):
                    return Validation(None, (_SEVERAL,), "parse")
                accepted = data, verdict
            elif verdict.failure_type == "schema":
                rejected = rejected or verdict
        return accepted[1] if accepted else rejected

    def _bare_word(self, word: str) -> Validation:
        """The model may have left out the quotes."""
        if self.wrapped and word.replace(" ", "").replace("_", "").replace("-", "").isalnum():
            bare = self._validate(dumps(word).decode())
            if bare.success:
                return bare
        return Validation(None, (_NO_JSON,), "parse")

    def _validate(self, candidate: str) -> Validation:
        try:
            data = from_json(candidate, allow_inf_nan=False)
        except ValueError:
            return Validation(None, (_NO_JSON,), "parse")
        inner, issues = self.unwrap(data), None
        for reading in (candidate,) if inner is data else (dumps(inner), candidate):
            try:
                return Validation(self._type.read(reading))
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
