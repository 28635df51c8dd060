"""Parses the lists, integers and durations in option values."""

import re

from bpftrace_perf.errors import UsageError

_SECONDS_PER_UNIT = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def split_list_values(values: tuple[str, ...]) -> list[str]:
    return [part for value in values for part in re.split(r"[,\s]+", value) if part]


def parse_positive_integer(option: str, text: str, maximum: int) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text) or not 0 < int(text) <= maximum:
        raise UsageError(f"invalid value for {option}: {text!r} (expected an integer from 1 to {maximum})")
    return int(text)


def parse_duration_s(option: str, text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+)\s*(|ms|s|m|h|d)", text.strip().lower())
    if not match or not float(match[1]):
        raise UsageError(
            f"invalid value for {option}: {text!r} (expected a positive duration such as 10, 0.5 or 2m)"
        )
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
