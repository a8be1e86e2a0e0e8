"""From a string such as "openai:gpt-6-luna" to its adapter."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import lru_cache, partial

from rejelly_nb import models
from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.errors import UnknownModelError
from rejelly_nb.models.presets import PRESETS

Factory = Callable[[str], ModelAdapter]
"""Makes an adapter from what follows the colon of a model string."""


def _local(name: str) -> ModelAdapter:
    return models.LocalModel(name) if name else models.LocalModel()


def _openai_compatible(provider: str, name: str) -> ModelAdapter:
    return models.OpenAIModel(name, provider=provider)


def _anthropic(name: str) -> ModelAdapter:
    return models.AnthropicModel(name, provider="anthropic")


FACTORIES: dict[str, Factory] = {
    "local": _local,
    **{provider: partial(_openai_compatible, provider) for provider in PRESETS},
    "anthropic": _anthropic,
}
_HAVE_A_DEFAULT = ("local",)
_ALIASES = {"google": "gemini", "claude": "anthropic", "grok": "xai"}
_FAMILIES = {"gpt": "openai", "o3": "openai", "o4": "openai", **_ALIASES}


@lru_cache(maxsize=256)
def resolve_model(spec: str) -> ModelAdapter:
    """Return the adapter for `local`, `local:<repo or folder>` or `<provider>:<model>`.

    resolve_model("ollama:qwen3")
    """
    prefix, _, name = spec.partition(":")
    prefix, name = prefix.strip().lower(), name.strip()
    if prefix in FACTORIES and (name or prefix in _HAVE_A_DEFAULT):
        return FACTORIES[prefix](name)
    guess = _suggest(spec.strip(), prefix, name)
    hint = f" Did you mean {guess!r}?" if guess else ""
    raise UnknownModelError(
        f"{spec!r:.80} is not a model.{hint} Write `local`, or provider:name with one of "
        f"{', '.join(FACTORIES)}. For another server, use OpenAIModel(name, base_url=…)."
    )


def _suggest(spec: str, prefix: str, name: str) -> str | None:
    owner, slash, rest = spec.partition("/")
    if slash and owner in FACTORIES:
        return f"{owner}:{rest}"
    family = prefix.partition("-")[0]
    if family != prefix and not name and (family in FACTORIES or family in _FAMILIES):
        return f"{_FAMILIES.get(family, family)}:{spec}"
    for close in get_close_matches(prefix, [*FACTORIES, *_ALIASES], n=1, cutoff=0.7):
        if name or close in _HAVE_A_DEFAULT:
            return f"{_ALIASES.get(close, close)}:{name}".removesuffix(":")
    return None
