"""The package's exceptions. The command line reports a ProfilerError without a traceback."""

from collections.abc import Iterable


class ProfilerError(Exception):
    """The operation failed. The message gives the cause, then a hint on how to fix it."""

    exit_status = 1

    @property
    def cause(self) -> str:
        """The first line of the message, for use as a warning when the error is not fatal."""
        return str(self).partition("\n")[0]


class UsageError(ProfilerError):
    """An option, event, key or filter is invalid."""

    exit_status = 2


class UnknownNameError(UsageError):
    """No event, key, command or other `kind` of object has the given name."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind


def find_nearest_name(name: str, candidates: Iterable[str]) -> str | None:
    import difflib  # slow to import, and needed only on error paths

    by_lower_case = {candidate.lower()[:200]: candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.lower()[:200], by_lower_case, n=1, cutoff=0)
    return by_lower_case[matches[0]] if matches else None


class SymbolLoadError(Exception):
    """The symbols of a file cannot be loaded. The message gives the cause, which the run reports as a warning."""


def make_unknown_name_error(kind: str, name: str, valid: Iterable[str], list_command: str = "") -> UsageError:
    nearest = find_nearest_name(name, valid)
    suggestion = "" if nearest is None else f"; the nearest is {nearest!r}"
    listing = f" (see `bpftrace-perf {list_command}`)" if list_command else ""
    return UnknownNameError(f"unknown {kind} {name[:200]!r}{suggestion}{listing}", kind)
