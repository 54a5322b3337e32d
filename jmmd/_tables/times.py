"""Dates as days, and durations and times of day as seconds."""

import contextlib
import datetime
import math
import re
from decimal import Decimal

import numpy as np

from jmmd._tables.columns import Cells

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<day>\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:19|20)?\d\d"
    r"|(?:19|20)\d\d(?:[-/](?:0\d|1[012])|-?w[0-5]\d(?:-?[1-7])?|[- ]?q[1-4]|\d{4}t\d{4,6}z?)"
    rf"|(?:\d\d?[-./ ]+)?{_MONTH}[-,/ ]+(?:\d\d)?\d\d|{_MONTH} \d\d?,? \d{{4}})"
    r"(?:,?[t ](?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?P<zone>[-+]\d\d(?::?\d\d)?)?)?"
)
_COUNT = r"(-?\d{1,12}(?:\.\d+)?)"
_PERIOD = re.compile(
    rf"(-?)p(?:{_COUNT}d)?(?:t(?:{_COUNT}h)?(?:{_COUNT}m)?(?:{_COUNT}s)?)?(?<=[dhms])"
)
_CLOCK = re.compile(
    r"(?:(-?\d{1,9}) days?,? ?\+?)?(?:(-?\d{1,9}(?::[0-5]\d){1,2}(?:\.\d+)?) ?(?:([ap])\.?m)?)?"
)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_DAY = datetime.timedelta(days=1)
_SHEET_DAYS = 25569  # from a spreadsheet's day 0 to 1970
_ZEROS = -1, 0, -_SHEET_DAYS, 1 - _SHEET_DAYS, 2 - _SHEET_DAYS  # the days that a 0 can be read as
_SPREADS, _NEAR = 4, 5 * 365  # a far date is so many interquartile ranges away, and so many days
_MOVING_ON = 30 * 365, 50 * 365  # the days by which a whole table may go back, and ahead


def in_seconds(cells: Cells, step: int | None = None) -> tuple[Cells, int | None]:
    """Durations and times of day as numbers, if most words are such or a `step` is known.

    The step is the seconds in the last place of "8:15", which only longer spellings beside it can
    tell. Without any it is 0, and such cells are counted in that last place.
    """
    durations = {word: time for word in cells.words if (time := _duration(word))}
    if step is None and len(durations) <= min(max(5, len(cells.words) // 2), len(cells.words) - 1):
        return cells, None
    if not durations:
        return cells, step
    long = [seconds for seconds, is_short in durations.values() if not is_short]
    shown = 0  # the step that these cells show
    if long:
        shown = 1 if any(seconds % 60 for seconds in long) else 60
    step = shown if step is None else step
    values = {
        word: float(seconds * (step or 1) if is_short else seconds / (1 if step else shown))
        for word, (seconds, is_short) in durations.items()
    }
    return cells.with_numbers(values), step


def _duration(word: str) -> tuple[Decimal, bool] | None:
    """The seconds that a word spells and whether it is short, as "8:15" is. Otherwise None."""
    if match := _PERIOD.fullmatch(word):
        counts = zip(match.groups("0")[1:], (86400, 3600, 60, 1), strict=True)
        return sum(Decimal(n) * unit for n, unit in counts) * Decimal(match[1] + "1"), False
    if not (match := _CLOCK.fullmatch(word)):
        return None
    days, clock, half = match.groups("")
    places = [Decimal(place) for place in (clock.lstrip("-") or "0").split(":")]
    if half:
        places = [places[0] % 12 + 12 * (half == "p"), *places[1:], Decimal(0)][:3]
    seconds = sum(place * 60**i for i, place in enumerate(reversed(places)))
    in_all = Decimal(days or 0) * 86400 + (-seconds if clock[:1] == "-" else seconds)
    return in_all, len(places) == 2 and not days


def holds_dates(cells: Cells) -> bool:
    """Whether most cells are dates: text, numbers like 20240131, or counts beside such."""
    filled = max(1, (~cells.missing).sum())
    compact = _is_compact(cells.numbers).sum()
    dates = cells.counts[[DATE.fullmatch(word) is not None for word in cells.words]].sum()
    if 50 * dates >= filled:
        dates += compact + np.isfinite(_counted_days(cells.numbers)).sum()
    return bool(2 * dates >= filled or compact >= 0.8 * filled)


def _is_compact(numbers: np.ndarray) -> np.ndarray:
    """Where they read as 20240131, 202401310930 or 20240131093000."""
    fits = (numbers > 1900_00_00) & (numbers < 2100_00_00_00_00_00)
    full = numbers[fits] * np.select([numbers[fits] < 1e8, numbers[fits] < 1e12], [1e6, 100], 1)
    month, day, hour, minute, second = (full // 100**i % 100 for i in range(4, -1, -1))
    dated = (abs(full - 2e13) < 1e12) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
    fits[fits] = dated & (hour < 24) & (minute < 60) & (second < 60) & (numbers[fits] % 1 == 0)
    return fits


def _counted_days(numbers: np.ndarray) -> np.ndarray:
    """Days since 1970 from a spreadsheet's days, or from Unix time in any unit. Otherwise NaN."""
    days = np.where((numbers > 1e4) & (numbers < 8e4), numbers - _SHEET_DAYS, np.nan)
    for unit in (1.0, 1e3, 1e6, 1e9):
        inside = (numbers > 1e8 * unit) & (numbers < 5e9 * unit)
        days[inside] = numbers[inside] / (86400 * unit)
    return days


def typed_days(*parts: np.ndarray) -> np.ndarray:
    """NumPy's dates, end to end, as days since 1970."""
    return (np.concatenate(parts, dtype="M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def to_days(name: str, cells: Cells, exact: bool) -> Cells:
    """Each date as days since 1970. If `exact`, day and month may not be in doubt."""
    counted = np.where(_is_compact(cells.numbers), np.nan, _counted_days(cells.numbers))
    rest = Cells(np.where(np.isnan(counted), cells.numbers, np.nan), cells.codes, cells.words)
    text = rest.as_text()
    day_first = np.array([_days(word, "%d %m") for word in text.words])
    both = zip(text.words, day_first, strict=True)
    month_first = np.array([day if w[:4].isdigit() else _days(w, "%m %d") for w, day in both])
    unread = np.isnan(day_first).sum() - np.isnan(month_first).sum()
    differ = np.flatnonzero(np.abs(day_first - month_first) > 0)
    if exact and unread == 0 and differ.size:
        raise ValueError(
            f"Column {name!r} has dates such as {text.words[differ[0]]!r}, where either the day "
            "or the month may come first. Write them as 2024-01-31, or leave the column out."
        )
    read = zip(text.words, month_first if unread > 0 else day_first, strict=True)
    days = {word: day for word, day in read if not math.isnan(day)}
    return Cells(counted, text.codes, text.words).with_numbers(days)


def far_days(first: np.ndarray, later: np.ndarray) -> list[np.ndarray]:
    """Where each table has a date far from the middle halves of both, or one that stands for 0.

    Dates move on, so the later table has a middle of its own unless it is decades away.
    """
    middle = np.nanquantile(first, [0.25, 0.75]) if np.isfinite(first).any() else np.zeros(2)
    back, ahead = np.maximum(_SPREADS * np.ptp(middle), _MOVING_ON)
    likely = later[(later > middle[0] - back) & (later < middle[1] + ahead)]
    middle = np.append(middle, np.quantile(likely, [0.25, 0.75]) if likely.size else [])
    reach = np.ptp(middle) / 2 + max(_SPREADS * np.ptp(middle), _NEAR)
    centre = (middle.min() + middle.max()) / 2
    return [(abs(days - centre) > reach) | np.isin(days // 1, _ZEROS) for days in (first, later)]


def _days(word: str, order: str) -> float:
    word = re.sub(r"^(\d{8})(?=\d{4,6}$)", r"\1t", word)
    word = re.sub(r"^(\d{4})[- ]?q([1-4])$", lambda q: f"{q[1]}-{3 * int(q[2]) - 2:02}", word)
    with contextlib.suppress(ValueError):
        moment = datetime.datetime.fromisoformat(word.upper())
        return (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH) / _DAY
    if not (match := DATE.fullmatch(word)):
        return math.nan
    hour, minute, second = (float(match[part] or 0) for part in ("hour", "minute", "second"))
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    if zone := match["zone"]:
        hour, minute = hour - int(zone[:3]), minute - int(zone[0] + (zone[3:].lstrip(":") or "0"))
    time = datetime.timedelta(hours=hour, minutes=minute, seconds=second)
    day = " ".join(a or b for a, b in re.findall(r"(\d+)|([a-z]{3})[a-z]*", match["day"]))
    forms = ("%Y %m %d", f"{order} %Y", f"{order} %y", "%Y %m")
    for form in (*forms, "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %Y", "%b %y"):
        with contextlib.suppress(ValueError):
            return (datetime.datetime.strptime(f"{day} Z", f"{form} %z") - _EPOCH + time) / _DAY
    return math.nan
