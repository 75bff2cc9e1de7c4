"""Integer division that rounds up."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    """The least multiple that is at least `size`."""
    return ceil_div(size, multiple) * multiple


def next_power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
