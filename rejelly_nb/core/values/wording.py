"""Amounts and names as people read them, in errors and in views alike."""

NANO_PER_USD = 1_000_000_000


def format_usd(nano: int) -> str:
    """Cents from a dollar up; below that, three significant digits, so nothing shows as $0.00."""
    if nano == 0:
        return "$0"
    if nano >= NANO_PER_USD:
        return f"${nano / NANO_PER_USD:,.2f}"
    whole, _, fraction = f"{round(nano, 3 - len(str(nano))) / NANO_PER_USD:.9f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def qualified_name(provider: str | None, name: str) -> str:
    """A model's name as users write it, such as `openai:gpt-6-luna`. A tool has no provider."""
    return f"{provider}:{name}" if provider and provider != name else name
