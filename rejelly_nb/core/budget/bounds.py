"""Choosing the bound on a reply: high enough not to cut it, and low enough to let others go too.

docs/budgets.md gives the rules in words.
"""

import math
from typing import NamedTuple

from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import Amount

# Calls in flight hold at most this part of the room, so that a job can finish after an interrupt.
_PART_IN_FLIGHT = 0.6
_MOST_IN_FLIGHT = 0.9  # once the rest is known to be enough to finish
_FINISHING_MARGIN = 1.25
_PART_WHILE_UNKNOWN = 0.3  # beside the first call, as the server may turn out to give no counts
_PART_BESIDE_A_JUDGE = 0.8  # the rest is for the calls that middleware makes
_SPARE_PART = 0.05  # what may go on widening bounds further than their replies suggest
_SPARE_TOKENS = 8_192
_WIDE_MARGIN = 4
_WIDE_TOKENS = 256
_WIDE_TOKENS_IN_ALL = 4_096  # shared by the calls in flight, so a lone call is seldom cut
_RETRY_GROWTH = 16
_CALLS_TO_LEARN_FROM = 30
_LEAST_FIRST_BOUND = 1_024


class Room(NamedTuple):
    """What is left under a cap. `held` is the part that calls in flight have, and may give back."""

    nano_usd: float
    tokens: float
    held: Amount
    waiting: int
    is_untouched: bool

    def fits(self, claim: Claim, part: float = 1, sharers: int = 1) -> int:
        """The longest reply that an equal share of this part of the room has space for."""
        return claim.output_within(self.nano_usd * part / sharers, self.tokens * part / sharers)

    def fits_now(self, claim: Claim, part: float = 1) -> int:
        """The same, beside the calls in flight."""
        nano_usd, tokens = self.nano_usd * part, self.tokens * part
        return claim.output_within(nano_usd - self.held.nano_usd, tokens - self.held.tokens)


class _Wish(NamedTuple):
    """A call is sent with `wanted` if that fits in this part of the room.

    If it doesn't even when nothing is in flight, it may go beyond that part as far as `needed`.
    """

    wanted: int
    needed: int
    part: float


def choose_bound(claim: Claim, room: Room) -> int:
    """The bound to send the call with now, or 0 if there is too little room for it."""
    wanted, needed, part = _wish(claim, room)
    least = least_useful_bound(claim, room)
    wanted = min(max(wanted, least), claim.output_tokens)
    if wanted <= room.fits_now(claim, part):
        return wanted
    if room.held.calls or least > room.fits(claim):
        return 0
    # No call will give room back, so it gets what there is.
    most = room.fits(claim, _most_part(claim))
    return max(least, min(wanted, max(room.fits(claim, part), needed), most))


def least_useful_bound(claim: Claim, room: Room) -> int:
    """A lower bound would be sure to cut the reply. A lone call under a new cap may always try."""
    if room.is_untouched and not claim.rows_left:
        return claim.least_output
    return max(claim.least_output, min(claim.lengths.shortest(), claim.output_tokens))


def part_in_flight(room: float, to_finish: float) -> float:
    """The part of the room that calls may hold, given what the rest of the job should cost."""
    if not to_finish < room < math.inf:
        return _PART_IN_FLIGHT
    return max(_PART_IN_FLIGHT, min(1 - _FINISHING_MARGIN * to_finish / room, _MOST_IN_FLIGHT))


def _wish(claim: Claim, room: Room) -> _Wish:
    if claim.in_batch:
        return _wish_in_a_batch(claim, room)
    if claim.cut_at and claim.cut_at >= claim.lengths.longest:
        return _wish_after_a_cut(claim, room, claim.cut_at)
    return _wish_from_replies(claim, room) if claim.lengths.longest else _first_wish(claim, room)


def _wish_in_a_batch(claim: Claim, room: Room) -> _Wish:
    """Each wave may take hours, and an interrupt loses none of it, so it may use all the room."""
    part, lengths = _most_part(claim), claim.lengths
    if claim.cut_at:
        return _Wish(claim.cut_at * _RETRY_GROWTH, claim.cut_at * _RETRY_GROWTH, part)
    if lengths.longest:
        return _Wish(_learned_bound(claim, room), 2 * lengths.longest, part)
    rows, generous = max(claim.rows_left, 1), min(_SPARE_TOKENS, claim.output_tokens)
    if claim.output_tokens <= _LEAST_FIRST_BOUND or room.fits(claim, part, rows) >= generous:
        return _Wish(max(generous, room.fits(claim, _PART_WHILE_UNKNOWN, rows)), 0, part)
    # The cap can't be generous to all, so a small first wave shows how long the replies are.
    share = room.fits(claim, _PART_WHILE_UNKNOWN, min(rows, _CALLS_TO_LEARN_FROM))
    return _Wish(max(_LEAST_FIRST_BOUND, min(share, generous)), 0, _PART_WHILE_UNKNOWN)


def _wish_after_a_cut(claim: Claim, room: Room, cut_at: int) -> _Wish:
    """The reply is longer than any so far, so nothing says how much more it needs."""
    needed = cut_at * _RETRY_GROWTH
    return _Wish(max(needed, room.fits_now(claim, 0.5)), needed, _most_part(claim))


def _wish_from_replies(claim: Claim, room: Room) -> _Wish:
    if _is_alone(claim) and claim.has_own_limit:
        part = 1.0
    elif claim.may_call_others:
        part = _PART_IN_FLIGHT
    else:
        part = part_in_flight(room.nano_usd, claim.nano_usd_to_finish)
    cut_at = claim.cut_at or 0
    return _Wish(max(_learned_bound(claim, room), 2 * cut_at), 2 * claim.lengths.longest, part)


def _first_wish(claim: Claim, room: Room) -> _Wish:
    """With nothing known, a call is generous, and few go at once."""
    alone = _is_alone(claim)
    if claim.has_own_limit:
        part = 1 if alone else _PART_IN_FLIGHT
    else:
        part = _PART_WHILE_UNKNOWN if room.held.calls else _PART_IN_FLIGHT
    return _Wish(claim.output_tokens, _WIDE_TOKENS_IN_ALL if alone else 0, part)


def _is_alone(claim: Claim) -> bool:
    return claim.rows_left <= 1 and not claim.may_call_others


def _most_part(claim: Claim) -> float:
    return _PART_BESIDE_A_JUDGE if claim.may_call_others else 1


def _learned_bound(claim: Claim, room: Room) -> int:
    """Enough for nearly every reply, and wider where all the calls that want to go still can."""
    enough = claim.lengths.enough()
    if claim.lengths.are_often_unconfirmed:  # then the cap counts whole bounds
        return enough
    peers = claim.rows_left if claim.in_batch else claim.peers
    calls = max(peers, room.held.calls + room.waiting + 1)
    wide = max(enough * _WIDE_MARGIN, _WIDE_TOKENS, _WIDE_TOKENS_IN_ALL // calls)
    # Short calls of tools say nothing about the length of the answer that follows them.
    if claim.offers_tools:
        wide = max(wide, _SPARE_TOKENS)
    spare = min(_SPARE_TOKENS, room.fits(claim, _SPARE_PART, calls))
    return max(enough, spare, min(wide, room.fits(claim, _PART_IN_FLIGHT, calls)))
