"""Users' text, made safe to show."""

import math
import unicodedata
from collections.abc import Iterable


def printable(text: object) -> str:
    """Text with control characters spelled out, so that a column's name cannot act."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def listed(texts: Iterable[str], limit: int = 20) -> str:
    """The first few texts, quoted so that they are safe to print."""
    quoted = [repr(text[:60]) for text in texts]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more


def display_width(text: str) -> int:
    """The width in a terminal's cells, of which a Chinese or Japanese character takes two."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def shortened(text: str, limit: int) -> str:
    """Printable text of at most this width. The middle goes, as names often differ at an end."""
    text = printable(text)
    if display_width(text) <= limit:
        return text
    half = (limit - 1) * len(text) // (2 * display_width(text))
    return f"{text[:half]}…{text[len(text) - half :]}"


def percent(share: float, digits: int = 0, down: bool = False) -> str:
    """A share in percent, with digits enough not to look like none or all. Bounds round `down`."""
    nearest = min(share, 1 - share)
    digits = max(digits, math.ceil(-math.log10(nearest)) - 2 if nearest > 1e-9 else 0)
    nearly_half_a_digit = 0.4999 * 10.0 ** (-2 - digits)  # formatting rounds to the nearest
    return f"{share - nearly_half_a_digit if down else share:.{digits}%}"


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 row" and "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
