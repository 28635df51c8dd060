"""Two's complement arithmetic on Python's unbounded integers."""


def to_signed(value: int, bit_count: int = 64) -> int:
    sign_bit = 1 << bit_count - 1
    return (value + sign_bit) % (2 * sign_bit) - sign_bit
