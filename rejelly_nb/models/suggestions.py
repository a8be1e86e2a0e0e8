"""The models that tab completion offers.

The price list can't serve for this: it keeps models for years after they are shut down. A test
checks these names against it, and against the shutdowns that providers' own packages announce.
"""

_OPENAI = (
    "gpt-6.3-astra",
    "gpt-6.2-astra",
    "gpt-6.2-sol",
    "gpt-6.1-sol",
    "gpt-6.1-terra",
    "gpt-6-astra",
    "gpt-6-sol",
    "gpt-6-luna",
    "gpt-5.6-sol",
    "gpt-5.6-terra",
    "gpt-5.6-luna",
    "gpt-5.5",
    "gpt-5.4",
    "gpt-5.4-mini",
)
_ANTHROPIC = (
    "claude-fable-5-2",
    "claude-opus-5-6",
    "claude-opus-5-5",
    "claude-sonnet-5-6",
    "claude-sonnet-5-5",
    "claude-haiku-5-5",
    "claude-haiku-4-5",
)

CURRENT_MODELS = {
    "openai": _OPENAI,
    "azure": _OPENAI,
    "anthropic": _ANTHROPIC,
    "gemini": ("gemini-4-argon", "gemini-4-neon", "gemini-3.8-flash", "gemini-3.5-flash-lite"),
    "openrouter": ("openai/gpt-6.1-sol", "openai/gpt-6-luna", "google/gemini-3.8-flash"),
    "deepseek": ("deepseek-flash", "deepseek-v4-pro"),
    "groq": ("openai/gpt-oss-120b", "openai/gpt-oss-20b", "qwen/qwen3.8-27b"),
    "mistral": ("mistral-large-4", "mistral-medium-latest", "mistral-small-latest"),
    "xai": ("grok-4.7", "grok-4.6"),
}
