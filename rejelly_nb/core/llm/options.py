"""What a request holds besides its messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypedDict


class ToolSpec(TypedDict):
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(slots=True)
class StreamOptions:
    """What a request holds besides its messages. Adapters must not change the dicts in it.

    `schema` always has an object at its root. `tool_choice` is "auto", "none", "required" or a
    tool's name. `max_tokens` is a cap's bound, which overrides any higher limit. `answer_now` says
    that the last reply was meant as the answer but missed the schema: an adapter that can't
    enforce a schema beside tools should now drop the tools. `corrections` are the texts of the
    user messages that the runtime wrote itself, to say why an answer was rejected. `will_resend`
    says that a later request will begin with all these messages, so they are worth caching.
    """

    schema: dict[str, Any] | None = None
    tools: Sequence[ToolSpec] = ()
    tool_choice: str | None = None
    additional_options: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    answer_now: bool = False
    corrections: frozenset[str] = frozenset()
    will_resend: bool = False

    def with_limit(self, max_tokens: int) -> "StreamOptions":
        options = StreamOptions(*_fields_of_options(self))  # a fifth of the time of `replace`
        options.max_tokens = max_tokens
        return options


_fields_of_options = attrgetter(*StreamOptions.__match_args__)

OUTPUT_LIMIT_OPTIONS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def without_limit(settings: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if not settings or settings.keys().isdisjoint(OUTPUT_LIMIT_OPTIONS):
        return settings
    return {key: settings[key] for key in settings if key not in OUTPUT_LIMIT_OPTIONS} or None
