"""Formats figures, for the terminal's tables and the report's alike."""

from launcher.units import GIB

UNKNOWN = "-"


def figure(value: float | None, form: str) -> str:
    return UNKNOWN if value is None else format(value, form)


def describe_cost(gpu_hours: float | None, goodput: float | None) -> str:
    parts = [f"{gpu_hours:,.2f} GPU-hours"] if gpu_hours else []
    if goodput is not None:
        parts.append(f"{goodput:.0%} goodput")
    return ", ".join(parts)


def gibibytes(size: float | None) -> str:
    return UNKNOWN if size is None else f"{size / GIB:,.2f} GiB"


def teraflops(value: float | None) -> str:
    return figure(value, ",.0f" if value and value >= 100 else ".3g")


def rounded(seconds: float) -> str:
    """Format a length of time in its two largest units."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days:,} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def first_sentences(error: str) -> str:
    """Return an error's first line, without the words that lead over to the next."""
    return error.partition("\n")[0].removesuffix(" Its log ends:")
