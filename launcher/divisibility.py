"""Finds the values that would divide evenly, for rules to offer and for the search to try."""

from math import isqrt


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    large = [number // factor for factor in small]
    return sorted({*small, *large})


def multiples_around(number: int, unit: int) -> list[int]:
    below = number // unit * unit
    return [multiple for multiple in (below, below + unit) if multiple > 0]


def neighbours(target: int, candidates: list[int]) -> list[int]:
    """Return the nearest candidates below and above the target. The candidates must be in rising order."""
    below = [candidate for candidate in candidates if candidate < target]
    above = [candidate for candidate in candidates if candidate > target]
    return below[-1:] + above[:1]


def divide_rounding_up(number: int, divisor: int) -> int:
    return -(-number // divisor)
