"""What the runtime asks of a model, and the events that a model streams back."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict

from rejelly_nb.core.llm.events import ModelEvent
from rejelly_nb.core.llm.messages import Message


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
    enforce a schema beside tools should now drop the tools.
    """

    schema: dict[str, Any] | None = None
    tools: Sequence[ToolSpec] = ()
    tool_choice: str | None = None
    additional_options: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    answer_now: bool = False


class ModelAdapter(Protocol):
    """A model. One `stream` is one request: the runtime retries, as a `ModelError` advises.

    An adapter may also have:

    - `calculate_cost(usage)`: integers per billing unit, or None if unknown;
    - `settings`: JSON for all else that shapes a reply, such as the endpoint and temperature;
    - `max_tokens`: the user's own limit on a reply;
    - `output_limit`: the most that the model can write;
    - `max_prompt_tokens(messages, options)`: a tighter bound for caps than a token per byte.
    """

    @property
    def id(self) -> str: ...

    @property
    def provider(self) -> str: ...

    def stream(
        self, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]: ...


ModelLike = ModelAdapter | str


def model_name(model: ModelAdapter) -> str:
    return model.id if model.id == model.provider else f"{model.provider}:{model.id}"
