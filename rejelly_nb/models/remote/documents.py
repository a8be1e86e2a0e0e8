"""Saying that a request had a PDF, when a server refuses it."""

from collections.abc import Sequence

from rejelly_nb.core.llm.content import SEND_ITS_TEXT, describe_document, documents_in
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.errors import ModelError


def note_documents(error: ModelError, messages: Sequence[Message]) -> None:
    """A server that takes no PDFs seldom says so: Ollama's words are "invalid message format"."""
    is_unexplained = type(error) is ModelError and error.status in (400, 415, 422, 500, 501)
    if is_unexplained and (held := first_document(messages)):
        error.args = (
            f"{error} The request has a PDF ({held}), which this server or model may not take. "
            f"{SEND_ITS_TEXT}",
        )


def first_document(messages: Sequence[Message]) -> str | None:
    held = (document for message in messages for document in documents_in(message["content"]))
    return next(map(describe_document, held), None)
