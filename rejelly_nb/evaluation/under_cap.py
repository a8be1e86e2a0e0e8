"""What the caps around a job will do to it: how many rows they cover, and how many run at once."""

import math
from collections.abc import Sequence

import numpy as np

from rejelly_nb.core.budget.bounds import part_in_flight
from rejelly_nb.core.budget.lengths import ReplyLengths
from rejelly_nb.core.budget.usage import usd_to_nano
from rejelly_nb.core.values.wording import NANO_PER_USD
from rejelly_nb.jobs.job import Job
from rejelly_nb.jobs.row import Outcome

_PROMPT_MARGIN = 4  # a prompt is reserved at a token for each byte


def room_for(pilot: Job) -> float:
    """The dollars that the tightest cap leaves for all the rows, the pilot's among them."""
    left = min(
        account.cap.nano_usd - account.spent.nano_usd - account.unconfirmed.nano_usd
        for account in pilot.budget.account.chain
    )
    return left / NANO_PER_USD + sum(each.full_usd or 0 for each in pilot.outcomes.values())


def calls_at_once(outcomes: Sequence[Outcome], cost: float, room: float, concurrency: int) -> float:
    """How many calls fit under the cap, on average. Fewer do as the job uses it up."""
    costs = [usd_to_nano(each.full_usd or 0) // each.calls for each in outcomes if each.calls]
    if room == math.inf or not any(costs):
        return concurrency
    held = max(_PROMPT_MARGIN * float(np.mean(costs)), ReplyLengths(costs).enough()) / NANO_PER_USD
    spent = np.linspace(0, min(cost, room), 100)
    in_flight = [part_in_flight(room - each, cost - each) * (room - each) for each in spent]
    return float(1 / np.mean(1 / np.clip(np.array(in_flight) / held, 1, concurrency)))
