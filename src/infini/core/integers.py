"""Integer helpers for the sizes and 64-bit kernel arguments of a plan."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(size: int) -> int:
    """Returns the smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def power_of_two_within(limit: int) -> int:
    """Returns the greatest power of two that is not above `limit`, or 1."""
    return 1 << max(limit, 1).bit_length() - 1


def as_int64(value: int) -> int:
    """Returns the signed 64-bit integer that has the same low 64 bits as `value`."""
    return (value + 2**63) % 2**64 - 2**63
