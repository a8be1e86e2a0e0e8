"""The names that the author of an adapter needs. The core defines them."""

from rejelly_nb.core.llm.adapter import (
    Extra,
    Finish,
    ModelAdapter,
    Reasoning,
    StreamOptions,
    Text,
    ToolCallChunk,
    Usage,
)

__all__ = [
    "Extra",
    "Finish",
    "ModelAdapter",
    "Reasoning",
    "StreamOptions",
    "Text",
    "ToolCallChunk",
    "Usage",
]
