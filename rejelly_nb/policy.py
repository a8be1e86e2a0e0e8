"""The primitives that `prompt_agent` and `prompt_chat` are built on, for policies of your own."""

from rejelly_nb.core.prompting.policy import PromptRuntime, create_agent_policy
from rejelly_nb.core.prompting.tool_round import execute_tools
from rejelly_nb.core.prompting.turn import execute_turn
from rejelly_nb.core.prompting.validation import (
    execute_validated_turn,
    execute_validation,
    parse_reply,
)

__all__ = [
    "PromptRuntime",
    "create_agent_policy",
    "execute_tools",
    "execute_turn",
    "execute_validated_turn",
    "execute_validation",
    "parse_reply",
]
