"""Reading the token counts of OpenAI's two APIs."""

from typing import Any

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.models.remote.reader import Reader, count_in, is_amount

_TICKS_PER_USD = 10**10  # xAI's unit


class OpenAIReader(Reader):
    _model: str | None = None
    _tier: str | None = None

    def note_terms(self, reply: dict[str, Any]) -> None:
        """Keep the model and the tier that a chunk or a response says are serving it."""
        model, tier = reply.get("model"), reply.get("service_tier")
        if model and isinstance(model, str):
            self._model = model
        self.may_have_cut_prompt = (
            self.request.endpoint.provider == "ollama"
            or reply.get("system_fingerprint") == "fp_ollama"
        )
        if tier and isinstance(tier, str) and tier != "auto":
            self._tier = tier

    def counted(self) -> Usage | None:
        if usage := read_usage(self.usage) if isinstance(self.usage, dict) else None:
            usage.model, usage.tier = self._model, self._tier
        return usage


def read_usage(raw: dict[str, Any]) -> Usage | None:
    """Read the token counts of either API. Returns None if the server only sent zeros."""
    prompt = count_in(raw, "prompt_tokens", "input_tokens")
    completion = count_in(raw, "completion_tokens", "output_tokens")
    inputs = raw.get("prompt_tokens_details") or raw.get("input_tokens_details")
    outputs = raw.get("completion_tokens_details") or raw.get("output_tokens_details")
    read = count_in(inputs, "cached_tokens") or count_in(raw, "prompt_cache_hit_tokens")
    written = count_in(inputs, "cache_write_tokens")
    if not prompt:
        return None
    # Some servers leave reasoning out of the completion count, but include it in the total.
    outside = max(0, count_in(raw, "total_tokens") - prompt - completion)
    reasoning = count_in(outputs, "reasoning_tokens") or outside
    read = min(read, prompt)
    written = min(written, prompt - read)
    usage = Usage(prompt, completion + outside, read, written, reasoning, _charge(raw))
    if written:
        by_lifetime = inputs and inputs.get("cache_write_tokens_details")
        usage.long_cache_write_tokens = min(written, count_in(by_lifetime, "ttl_12h_tokens"))
    usage.extras = _extras(inputs, outputs)
    return usage


def _extras(inputs: Any, outputs: Any) -> dict[str, int] | None:
    counts = {
        "input_audio_tokens": count_in(inputs, "audio_tokens"),
        "output_audio_tokens": count_in(outputs, "audio_tokens"),
        "output_image_tokens": count_in(outputs, "image_tokens"),
    }
    return {name: count for name, count in counts.items() if count} or None


def _charge(raw: dict[str, Any]) -> float | None:
    if type(ticks := raw.get("cost_in_usd_ticks")) is int and ticks > 0:
        return ticks / _TICKS_PER_USD
    if not is_amount(cost := raw.get("cost")):
        return None
    if not raw.get("is_byok"):
        return float(cost)
    # With the user's own upstream key, OpenRouter's `cost` is only its fee.
    details = raw.get("cost_details")
    upstream = details.get("upstream_inference_cost") if isinstance(details, dict) else None
    return float(cost + upstream) if is_amount(upstream) else None
