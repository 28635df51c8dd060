"""Roll-ups: the sums of the history's past hours and days. They are a cache, and the intervals are never removed for them."""

import hashlib
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from bpftrace_perf.agent.history import ROLLUP_DIRECTORY, VERSION, HistoryFile, list_history_files
from bpftrace_perf.agent.interval_group import IntervalGroup
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.formats.columnar import FORMAT_ID, read_columnar, write_columnar
from bpftrace_perf.formats.json_reader import load_reports
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.report import Report
from bpftrace_perf.util.atomic_write import write_atomically

HOUR_S = 3600
PERIODS_S = (24 * HOUR_S, HOUR_S)
_MIN_MEMBER_COUNT = 8


class Part(NamedTuple):
    """An interval or a roll-up. `report` is an error if the file cannot be read."""

    files: Sequence[HistoryFile]
    report: Report | ProfilerError


class RollupReader:
    """Reads one view of one directory. It writes the missing roll-ups, if this user owns the directory."""

    def __init__(self, directory: str, view_files: Sequence[HistoryFile], names: StringTable) -> None:
        self._directory, self._view_files, self._names = f"{directory}/{ROLLUP_DIRECTORY}", view_files, names
        self._can_write = os.stat(directory).st_uid == os.geteuid()
        self._indices = {history_file.path: index for index, history_file in enumerate(view_files)}

    def iter_parts(self, files: Sequence[HistoryFile], periods_s: Sequence[int]) -> Iterator[Part]:
        """Yield parts that cover `files`, which are consecutive. `periods_s` are the roll-ups to use, longest first."""
        if not periods_s:
            for history_file in files:
                yield from self._read_interval(history_file)
            return
        for members in self.group_by_period(files, periods_s[0]):
            path = self.get_rollup_path(members, periods_s[0])
            if path and (report := self._read_rollup(path)):
                yield Part(members, report)
            elif path and self._can_write:
                yield from self._build_rollup(path, members, periods_s)
            else:
                yield from self.iter_parts(members, periods_s[1:])

    @staticmethod
    def group_by_period(files: Sequence[HistoryFile], period_s: int) -> Iterator[list[HistoryFile]]:
        return (list(members) for _, members in groupby(files, lambda entry: entry.midpoint // period_s))

    def get_rollup_path(self, members: Sequence[HistoryFile], period_s: int) -> str | None:
        """Return None unless `members` are all the intervals of a period that has ended. The name depends on each."""
        first, last = self._indices[members[0].path], self._indices[members[-1].path]
        neighbours = [*self._view_files[max(first - 1, 0) : first], *self._view_files[last + 1 : last + 2]]
        period_index = int(members[0].midpoint // period_s)
        if (
            len(members) < _MIN_MEMBER_COUNT
            or last + 1 == len(self._view_files)
            or any(entry.midpoint // period_s == period_index for entry in neighbours)
        ):
            return None
        digest = hashlib.sha256(FORMAT_ID.encode())
        try:
            for member in members:
                status = os.stat(member.path)
                digest.update(
                    f"{os.path.basename(member.path)} {status.st_size} {status.st_mtime_ns}\n".encode()
                )
        except FileNotFoundError:  # the agent has just removed it
            return None
        return f"{self._directory}/{int(members[0].start)}-{period_s}s-{members[0].view}-{digest.hexdigest()[:16]}.npz"

    def _read_interval(self, history_file: HistoryFile) -> list[Part]:
        try:
            if history_file.version > VERSION:
                raise ProfilerError(
                    f"{history_file.path} has version {history_file.version}: upgrade bpftrace-perf."
                )
            return [Part([history_file], report) for report in load_reports(history_file.path, self._names)]
        except ProfilerError as error:
            return [Part([history_file], error)]

    def _read_rollup(self, path: str) -> Report | None:
        try:
            return read_columnar(path, self._names)
        except (
            OSError,
            ValueError,
            TypeError,
            LookupError,
            EOFError,
            ProfilerError,
            zipfile.BadZipFile,
            zlib.error,
        ):
            return None  # missing or corrupt, so it is built again

    def _build_rollup(
        self, path: str, members: Sequence[HistoryFile], periods_s: Sequence[int]
    ) -> Iterator[Part]:
        """Yield the new roll-up, or its parts if they are not all readable and of one configuration."""
        parts, group = list(self.iter_parts(members, periods_s[1:])), IntervalGroup()
        for files, report in parts:
            if isinstance(report, ProfilerError) or report.time_axis or group.find_conflict(report):
                yield from parts
                return
            group.add_intervals(files, report, None)
        if len(group.representatives) > 1:
            yield from parts
            return
        total = group.merge_reports()
        with suppress(OSError):  # a full or read-only disk only makes the next read as slow as this one
            os.makedirs(self._directory, 0o700, exist_ok=True)
            with write_atomically(path, 0o600, f"{os.path.basename(path)}.{os.getpid()}") as file:
                write_columnar(total, file)
        yield Part(members, total)


def update_rollups(directory: str) -> None:
    """Write the roll-ups that are missing. Each period has its own names, which bounds the memory."""
    all_files = list_history_files(directory)
    for view in {entry.view for entry in all_files}:
        view_files = [entry for entry in all_files if entry.view == view]
        finder = RollupReader(directory, view_files, StringTable())
        for level, period_s in reversed(list(enumerate(PERIODS_S))):
            for members in finder.group_by_period(view_files, period_s):
                if (path := finder.get_rollup_path(members, period_s)) and not os.path.exists(path):
                    for _ in RollupReader(directory, view_files, StringTable()).iter_parts(
                        members, PERIODS_S[level:]
                    ):
                        pass


if __name__ == "__main__":
    import sys

    os.nice(19)
    update_rollups(sys.argv[1])
