"""Finding the rows of a pilot that paid to fill a prompt cache, which a job does only once."""

from collections.abc import Sequence

from rejelly_nb.jobs.row import Outcome


def warming_rows(outcomes: Sequence[Outcome]) -> list[bool]:
    """Whether each row is one of a few that found the cache empty, and filled it for the rest."""
    cold = [outcome.wrote_first for outcome in outcomes]
    if any(outcome.cached_tokens for outcome in outcomes):
        # The first row may write nothing, as it takes a second prompt to show what they share.
        cold[0] |= not outcomes[0].cached_tokens
    is_rare = sum(cold) <= max(2, len(cold) // 10) and sum(cold) * 2 < len(cold)
    return cold if is_rare else [False] * len(cold)


def cached_share(outcomes: Sequence[Outcome], cold: Sequence[bool], rows: int) -> float:
    """The part of all rows' prompt tokens that will be read from the cache."""
    warm = [outcome for outcome, is_cold in zip(outcomes, cold, strict=True) if not is_cold]
    if not (cached := sum(outcome.cached_tokens for outcome in warm)):
        return 0
    return cached / sum(outcome.prompt_tokens for outcome in warm) * (1 - sum(cold) / rows)
