"""Choosing the bound on a reply: high enough not to cut it, and low enough to let others go too.

docs/budgets.md gives the rules in words.
"""

from typing import NamedTuple

from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import Amount

# Calls in flight hold at most this part of the room, so an interrupt can't use up a cap.
PART_IN_FLIGHT = 0.6
_WIDE_MARGIN = 4
_WIDE_TOKENS = 256
_WIDE_TOKENS_IN_ALL = 4_096  # shared by the calls in flight, so a lone call is seldom cut
_LONE_CALL_TOKENS = 32_768
_RETRY_GROWTH = 16


class Room(NamedTuple):
    """What is left under a cap. `held` is the part that calls in flight have, and may give back."""

    nano_usd: float
    tokens: float
    held: Amount
    waiting: int

    def fits(self, claim: Claim, part: float = 1, sharers: int = 1) -> int:
        """The longest reply that an equal share of this part of the room has space for."""
        return claim.output_within(self.nano_usd * part / sharers, self.tokens * part / sharers)

    def fits_now(self, claim: Claim, part: float = 1) -> int:
        """The same, beside the calls in flight."""
        nano_usd, tokens = self.nano_usd * part, self.tokens * part
        return claim.output_within(nano_usd - self.held.nano_usd, tokens - self.held.tokens)


def choose_bound(claim: Claim, room: Room) -> int:
    """The bound to send the call with now, or 0 if there is too little room for it."""
    alone = claim.peers == 1 and not claim.may_call_others
    part = 1 if alone and claim.has_own_limit else PART_IN_FLIGHT
    longest = claim.lengths.longest
    if claim.cut_at and longest <= claim.cut_at:  # nothing says how much more it needs
        part, needed = 1, claim.cut_at * _RETRY_GROWTH
        wanted = max(needed, room.fits_now(claim, 0.5))
    elif longest:
        needed = 2 * max(longest, claim.cut_at or 0)
        wanted = max(_learned_bound(claim, room), 2 * (claim.cut_at or 0))
    else:
        needed, wanted = _LONE_CALL_TOKENS if alone else claim.least_output, claim.output_tokens
    wanted = min(max(wanted, claim.least_output), claim.output_tokens)
    if wanted <= room.fits_now(claim, part):
        return wanted
    if room.held.calls:
        return 0
    # No call will give room back, so it gets what there is, unless that is sure to cut it.
    least = least_useful_bound(claim)
    share = max(room.fits(claim, part), needed, least)
    bound = min(max(wanted, least), share, room.fits(claim))
    return bound if bound >= least else 0


def least_useful_bound(claim: Claim) -> int:
    return max(claim.least_output, min(claim.lengths.shortest(), claim.output_tokens))


def _learned_bound(claim: Claim, room: Room) -> int:
    """Enough for nearly every reply, and wider where all the calls that want to go still can."""
    enough = claim.lengths.enough()
    if not claim.lengths.are_counted:  # then the cap counts the whole bound, whatever is written
        return enough
    calls = max(claim.peers, room.held.calls + room.waiting + 1)
    wide = max(enough * _WIDE_MARGIN, _WIDE_TOKENS, _WIDE_TOKENS_IN_ALL // calls)
    return max(enough, min(wide, room.fits(claim, PART_IN_FLIGHT, calls)))
