"""Formats figures, for the terminal's tables and the report's alike."""

from launcher.units import GIB

UNKNOWN = "-"


def figure(value: float | None, form: str) -> str:
    return UNKNOWN if value is None else format(value, form)


def gibibytes(size: float | None) -> str:
    return UNKNOWN if size is None else f"{size / GIB:,.2f} GiB"


def teraflops(value: float | None) -> str:
    return figure(value, ",.0f" if value and value >= 100 else ".3g")
