"""Numbers, dates and paths as people type them and spreadsheets save them.

Each reader gives the text's one meaning, or raises a `ValueError` that says why it has none.
"""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from pathlib import Path

import pandas as pd
from dateutil import parser

# Neither matches "1,250", since that comma may group thousands or mark decimals.
_DECIMAL_POINT = re.compile(r"[-+]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,}|([ '’]\d{3})+(\.\d+)?)")
_DECIMAL_COMMA = re.compile(
    r"[-+]?(\d{1,3}(([. '’]\d{3})+,\d+|(\.\d{3}){2,})|\d+,(\d\d?|\d{4,})|0,\d+)"
)
_ACCOUNTING = re.compile(r"\((\d[\d.,' ]*)\)|(\d[\d.,' ]*)-")  # (3.25) and 3.25- are negative
_WIDE = re.compile("[\uff01-\uff5e]+")
_YEAR = re.compile(r"(?<!\d)\d{4}(?!\d)")
_CLOCK = re.compile(r"\d\d?(:\d\d){1,2}(\.\d+)? ?([ap]\.?m\.?)?|\d\d? ?[ap]\.?m\.?", re.IGNORECASE)
# dateutil fills what a text lacks from a default, so two defaults show whether it lacks anything.
_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 3)
_EXACT_FLOATS = 2**53


def read_whole(number: float) -> int:
    """One blank cell makes floats of a column of whole numbers, and rounds the long ones."""
    if abs(number) > _EXACT_FLOATS:
        raise ValueError("is a float that may have lost digits. Read the column with dtype=str")
    return int(number)


def read_digits(text: str) -> str:
    """A number without its grouping marks, and with a decimal point."""
    text = _narrow(text).replace("\N{MINUS SIGN}", "-")
    if negative := _ACCOUNTING.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    if _DECIMAL_POINT.fullmatch(text):
        return re.sub("[, '’]", "", text)
    if _DECIMAL_COMMA.fullmatch(text):
        return re.sub("[. '’]", "", text).replace(",", ".")
    return text


def read_integer(text: str) -> str:
    """Pydantic would read "2.000" as 2, though its point may group thousands."""
    digits = read_digits(text)
    if "," not in text and re.fullmatch(r"[-+]?[1-9]\d{0,2}\.000", digits):
        raise ValueError("may group thousands. Read the file with its thousands= mark")
    return digits


def read_datetime(text: str) -> datetime:
    text = _narrow(re.sub(r"[年년月월] ?", "-", text).replace("日", " ").replace("일", " "))
    # This also reads "2026-W10", which names a week and no day.
    if "W" not in text:
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    text = re.sub(r"(UTC|GMT)(?=[-+]\d)", "", text)  # dateutil would reverse the offset's sign
    orders = (False, False) if _YEAR.match(text) else (False, True)
    try:
        first, second = (
            parser.parse(text, default=default, dayfirst=dayfirst, tzinfos=_zone)
            for default, dayfirst in zip(_DEFAULTS, orders, strict=True)
        )
    except (parser.ParserError, OverflowError):
        advice = "Write it as 2026-03-25"
        if re.fullmatch(r"\d{5}(\.\d+)?", text):
            advice = 'For days from Excel, use pd.to_datetime(…, unit="D", origin="1899-12-30")'
        raise ValueError(f"is no date. {advice}") from None
    if first.year != second.year or f"{first.year}" not in _YEAR.findall(text):
        raise ValueError(
            "has no year of four digits. Convert the column with pd.to_datetime(…, format=…)"
        )
    if (first.month, first.day) == (second.day, second.month) and first != second:
        raise ValueError(
            f"could be {first.day} {first:%B} or {second.day} {second:%B}. Convert the column "
            "with pd.to_datetime(…, dayfirst=True), or dayfirst=False"
        )
    if first != second:
        raise ValueError("lacks its day or its month. Write it as 2026-03-25")
    return first


def read_timestamp(text: str) -> pd.Timestamp:
    """Unlike a datetime, it keeps nanoseconds."""
    moment, nanos = pd.Timestamp(read_datetime(text)), re.search(r":\d\d[.,]\d{6}(\d{1,3})", text)
    return moment + pd.Timedelta(int(nanos[1].ljust(3, "0"))) if nanos else moment


def read_date(text: str) -> date:
    return day_of(read_datetime(text))


def day_of(moment: datetime) -> date:
    if moment.time() != time():
        raise ValueError("has a time of day. Declare a datetime, or pass the column's .dt.date")
    return moment.date()


def read_time(text: str) -> time | str:
    text = _narrow(text)
    if _CLOCK.fullmatch(text):
        with suppress(ValueError):
            return parser.parse(text).time()
    if re.fullmatch(r"[\d.]+", text):
        raise ValueError("is a number. Write a time as 14:30")
    return text


def read_duration(text: str) -> timedelta | str:
    text = _narrow(text)
    if re.fullmatch(r"[-+]?[\d.,]+(:\d+)?", text):
        raise ValueError("has no unit. Convert the column with pd.to_timedelta(…, unit=…)")
    # Pydantic reads ISO 8601, in which pandas would take months for minutes.
    if "P" not in text[:2]:
        with suppress(ValueError):
            return pd.Timedelta(text).to_pytimedelta()
    return text


def read_path(text: str) -> Path:
    """The file or folder, which must exist. Windows puts quotes round a path that it copies."""
    tidy = text.strip().strip('"')
    for spelling in (text, tidy, tidy.replace("\\", "/")):
        with suppress(OSError, RuntimeError):  # too long for a name, or the home of no user
            if spelling and (path := Path(spelling).expanduser()).exists():
                return path
    raise ValueError(
        f"does not exist, as seen from {Path.cwd()}. Mend the path or, for a file that is yet "
        "to be written, declare a str or a pydantic.NewPath"
    )


def _narrow(text: str) -> str:
    """Text with ordinary digits and spaces. Full normalisation would also turn 10² into 102."""
    if not text.isascii():
        text = _WIDE.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    return " ".join(text.split())


def _zone(name: str | None, offset: int | None) -> tzinfo | None:
    if offset is not None:
        return timezone(timedelta(seconds=offset)) if offset else UTC
    if name:
        raise ValueError(f"has the zone {name}, which is no offset. Write one, such as -05:00")
    return None
