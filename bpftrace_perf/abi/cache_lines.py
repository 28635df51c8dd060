"""Cache line sizes, in bytes."""

from collections.abc import Iterable

DEFAULT_CACHE_LINE_SIZE = 64
_VALID_SIZES = {1 << exponent for exponent in range(4, 13)}


def choose_cache_line_size(reported_sizes: Iterable[int], cpu_description: str) -> int:
    """Return the first valid value of `reported_sizes`, or else the size that the CPU family has."""
    default = 128 if "POWER" in cpu_description.upper() else DEFAULT_CACHE_LINE_SIZE
    return next((size for size in reported_sizes if size in _VALID_SIZES), default)
