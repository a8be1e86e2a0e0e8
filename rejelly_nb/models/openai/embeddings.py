"""The Embeddings API: its request, and its reply as many servers really send it."""

from array import array
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.llm.embedding import Embeddings
from rejelly_nb.core.values.json import parse_json
from rejelly_nb.errors import ContextOverflowError, ModelError
from rejelly_nb.models.http.errors import ServerFault

if TYPE_CHECKING:
    from rejelly_nb.models.http.client import Response

PATH = "/embeddings"
_MAX_REPLY_BYTES = 256 * 2**20


def make_body(model: str, texts: Sequence[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    # Base64 is a quarter of the size of decimal numbers, and far quicker to read.
    return {"model": model, "encoding_format": "base64", **settings, "input": texts}


async def read_reply(response: "Response", name: str) -> Embeddings:
    try:
        body = await response.read_all(_MAX_REPLY_BYTES)
    finally:
        response.close()
    try:
        reply = parse_json(body)
        if reply.get("error"):
            raise ServerFault(reply)
        # The items may come in any order, and Gemini leaves out an index of 0.
        items = sorted(reply["data"], key=lambda item: item.get("index") or 0)
        return Embeddings([_vector(item["embedding"]) for item in items], _usage(reply))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise ModelError(
            f"{name} answered with something other than embeddings: {body[:80]!r}. "
            "Check that the URL is the base URL of the API.",
            billable=True,
        ) from None


def as_overflow(error: ModelError, fault: Exception, name: str) -> ModelError | None:
    """The error for a request that is too large, if it was. No wait would let such a one pass."""
    if not isinstance(fault, ServerFault):
        return None
    if not (isinstance(error, ContextOverflowError) or "too large" in fault.message.lower()):
        return None
    return ContextOverflowError(
        f"{name} answered {fault.status}: {fault.message.rstrip('.'):.600}. "
        "Split long texts into passages.",
        status=fault.status,
    )


def _vector(embedding: Any) -> "array[float]":
    return array("f", b64decode(embedding) if isinstance(embedding, str) else embedding)


def _usage(reply: dict[str, Any]) -> Usage | None:
    usage = reply.get("usage") or {}
    tokens, cost = usage.get("prompt_tokens") or usage.get("total_tokens"), usage.get("cost")
    if type(tokens) is not int or tokens <= 0:
        return None
    return Usage(tokens, cost_usd=cost if isinstance(cost, int | float) and cost >= 0 else None)
