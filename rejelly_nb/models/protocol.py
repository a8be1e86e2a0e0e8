"""The names that the author of an adapter needs. The core defines them."""

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.core.llm.embedding import BatchLimits, Embeddings
from rejelly_nb.core.llm.events import Extra, Finish, Reasoning, Sent, Text, ToolCallChunk
from rejelly_nb.core.llm.options import StreamOptions

__all__ = [
    "BatchLimits",
    "Embeddings",
    "Extra",
    "Finish",
    "ModelAdapter",
    "Reasoning",
    "Sent",
    "StreamOptions",
    "Text",
    "ToolCallChunk",
    "Usage",
]
