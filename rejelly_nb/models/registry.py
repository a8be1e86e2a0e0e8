"""From a string such as "openai:gpt-5-mini" to its adapter."""

from difflib import get_close_matches
from functools import lru_cache

from rejelly_nb import models
from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.errors import UnknownModelError
from rejelly_nb.models.presets import PRESETS

_PREFIXES = ("local", *PRESETS)
_ALIASES = {"google": "gemini", "claude": "anthropic", "grok": "xai"}
_FAMILIES = {"gpt": "openai", "o3": "openai", "o4": "openai", **_ALIASES}


@lru_cache(maxsize=256)
def resolve_model(spec: str) -> ModelAdapter:
    """Return the adapter for `local`, `local:<repo or folder>` or `<provider>:<model>`.

    resolve_model("ollama:qwen3")
    """
    prefix, _, name = spec.partition(":")
    prefix, name = prefix.strip().lower(), name.strip()
    if prefix == "local":
        return models.LocalModel(name) if name else models.LocalModel()
    if prefix in PRESETS and name:
        return models.OpenAIModel(name, provider=prefix)
    guess = _suggest(spec.strip(), prefix, name)
    hint = f" Did you mean {guess!r}?" if guess else ""
    raise UnknownModelError(
        f"{spec!r:.80} is not a model.{hint} Write `local`, or provider:name with one of "
        f"{', '.join(PRESETS)}. For another server, use OpenAIModel(name, base_url=…)."
    )


def _suggest(spec: str, prefix: str, name: str) -> str | None:
    owner, slash, rest = spec.partition("/")
    if slash and owner in _PREFIXES:
        return f"{owner}:{rest}"
    family = prefix.partition("-")[0]
    if family != prefix and not name and (family in PRESETS or family in _FAMILIES):
        return f"{_FAMILIES.get(family, family)}:{spec}"
    for close in get_close_matches(prefix, [*_PREFIXES, *_ALIASES], n=1, cutoff=0.7):
        if name or close == "local":
            return f"{_ALIASES.get(close, close)}:{name}".removesuffix(":")
    return None
