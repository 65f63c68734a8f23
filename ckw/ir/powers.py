"""Rounds a size to a power of two."""


def power_of_two_below(value: float) -> int:
    """The largest one that is at most `value`, or 1."""
    return 1 << (max(int(value), 1).bit_length() - 1)


def power_of_two_above(count: int) -> int:
    """The smallest one that is at least `count`."""
    return power_of_two_below(2 * count - 1)
