"""What a reply of the Messages API says that it used, and on which terms."""

from collections.abc import Mapping
from typing import Any

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.models.remote.reader import count_in

# The price list has no rates for inference that stays in the US, so the tier's name carries it.
IN_THE_US = " in the US"
US_SURCHARGE = 1.1


def read_usage(raw: Mapping[str, Any], asked: Mapping[str, Any]) -> Usage | None:
    """`input_tokens` leaves out what was read from the cache or written to it."""
    read = count_in(raw, "cache_read_input_tokens")
    written = count_in(raw, "cache_creation_input_tokens")
    if not (prompt := count_in(raw, "input_tokens") + read + written):
        return None
    thought = count_in(raw.get("output_tokens_details"), "thinking_tokens")
    usage = Usage(prompt, count_in(raw, "output_tokens"), read, written, thought)
    for_an_hour = count_in(raw.get("cache_creation"), "ephemeral_1h_input_tokens")
    usage.long_cache_write_tokens = min(written, for_an_hour)
    usage.tier = tier_of({**asked, **raw})
    if searches := count_in(raw.get("server_tool_use"), "web_search_requests"):
        usage.extras = {"web_searches": searches}
    return usage


def tier_of(terms: Mapping[str, Any]) -> str:
    """One name for the speed, service tier and place in a request's settings or a reply's usage."""
    tier = "fast" if terms.get("speed") == "fast" else str(terms.get("service_tier") or "standard")
    return tier + IN_THE_US if terms.get("inference_geo") == "us" else tier
