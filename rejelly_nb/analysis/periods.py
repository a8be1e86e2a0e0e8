"""Spans of time: where `since` begins, and the day, week or month of a call."""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from time import time

import pandas as pd

Since = str | date | timedelta

PERIODS = {"day": "D", "week": "W", "month": "M"}
AGE = re.compile(r"(\d{1,6}(?:\.\d+)?) ?(min|h|d|w|(?:minute|hour|day|week)s?)")
_SECONDS = {"m": 60, "h": 3_600, "d": 86_400, "w": 604_800}  # by a unit's first letter


def start_of(since: Since | None) -> float:
    """In Unix seconds. A day begins at midnight UTC, and a time with no zone is local."""
    if since is None:
        return -math.inf
    if isinstance(since, str):
        if age := AGE.fullmatch(since.strip().lower()):
            return start_of(timedelta(seconds=float(age[1]) * _SECONDS[age[2][0]]))
        for kind in (date, datetime):
            with suppress(ValueError):
                return start_of(kind.fromisoformat(since))
    elif isinstance(since, timedelta) and since >= timedelta(0):
        return max(time() - since.total_seconds(), 0)
    elif isinstance(since, datetime):
        if pd.notna(since):
            return datetime.timestamp(since)
    elif isinstance(since, date):
        return datetime(since.year, since.month, since.day, tzinfo=UTC).timestamp()
    raise ValueError(
        "since must be an age such as '30min', '12h', '7d' or '2w', a date such as '2027-01-31', "
        f"a datetime or a timedelta, not {since!r:.60}."
    )


def times_in(usage: pd.DataFrame) -> "pd.Series[pd.Timestamp]":
    """A frame that was read from CSV has its times as text."""
    return pd.to_datetime(usage["time"], utc=True, format="ISO8601", cache=False)


def period_of(usage: pd.DataFrame, name: str) -> "pd.Series[pd.Timestamp]":
    """The date on which each call's day, week or month began. A week begins on Monday.

    It goes by the zone of the frame's times, which is UTC unless the user has converted them.
    """
    zone = getattr(usage["time"].dtype, "tz", UTC)
    periods = times_in(usage).dt.tz_convert(zone).dt.tz_localize(None).dt.to_period(PERIODS[name])
    return periods.dt.start_time.rename(name)
