"""Users' text, made safe to show."""


def printable(text: object) -> str:
    """Text with control characters spelled out, so that a column's name cannot act."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
