"""PDFs on OpenAI's APIs, which not every compatible server takes."""

from collections.abc import Sequence

from rejelly_nb.core.llm.adapter import ModelAdapter, model_name
from rejelly_nb.core.llm.content import Document
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.errors import ModelError
from rejelly_nb.models.remote.documents import first_document

_ANTHROPIC_URL = "https://api.anthropic.com/"  # a `base_url` may name it, as well as the preset


def wire_fields(document: Document) -> dict[str, str]:
    """The server tells a file's type from its name."""
    name = document["name"]
    return {
        "filename": name if name.endswith(".pdf") else f"{name}.pdf",
        "file_data": document["url"],
    }


def refuse_if_dropped(model: ModelAdapter, url: str, messages: Sequence[Message]) -> None:
    if url.startswith(_ANTHROPIC_URL) and (held := first_document(messages)):
        raise ModelError(
            f"{model_name(model)} would answer without reading the PDF ({held}), as Anthropic's "
            f"OpenAI-compatible endpoint ignores files. Use 'anthropic:{model.id}' as the model."
        )
