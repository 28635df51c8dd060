"""The directory of reports, one for each view and interval. docs/agent.md describes the format."""

import fcntl
import gzip
import os
import re
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.formats.json import render_json
from bpftrace_perf.model.report import Report
from bpftrace_perf.util.atomic_write import write_atomically
from bpftrace_perf.util.interpreter import find_interpreter

VERSION = 1
_FILE_NAME_PATTERN = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-(\d{1,12})ms-([a-z0-9]+)\.v(\d+)\.json\.gz")
_TEMPORARY_FILE_NAME, _RUNNING_MARKER_NAME = ".draft", ".running"
_BLOCK_BYTES = 4096
ROLLUP_DIRECTORY = "rollups"
_ROLLUP_NAME_PATTERN = re.compile(
    r"(\d+)-\d+s-[a-z0-9]+-[0-9a-f]+\.npz(\.\d+)?"
)  # the first interval's start
_ROLLUP_UPDATE_INTERVAL_S = 4 * 3600


class HistoryFile(NamedTuple):
    start: float
    duration: float
    view: str
    version: int
    path: str

    @property
    def end(self) -> float:
        return self.start + self.duration

    @property
    def midpoint(self) -> float:
        return self.start + self.duration / 2


def list_history_files(directory: str) -> list[HistoryFile]:
    """Return the history files in `directory`, oldest first. Other files are neither read nor removed."""
    files = []
    for name in filter(None, map(_FILE_NAME_PATTERN.fullmatch, os.listdir(directory))):
        with suppress(ValueError):
            start = datetime.fromisoformat(name[1]).timestamp()
            files.append(
                HistoryFile(start, int(name[2]) / 1000, name[3], int(name[4]), f"{directory}/{name[0]}")
            )
    return sorted(files)


def _get_disk_usage(path: str) -> int:
    try:
        return -(-os.path.getsize(path) // _BLOCK_BYTES) * _BLOCK_BYTES
    except FileNotFoundError:
        return 0


class History:
    def __init__(self, directory: str, log_warning: Callable[[str], None]) -> None:
        self.error_count = 0
        self._directory, self._log_warning = directory, log_warning
        self._unsaved_count = 0
        self._rollup_process: subprocess.Popen[bytes] | None = None
        self._rollup_period_index: int | None = None
        self._clock_offset = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        try:
            os.makedirs(directory, 0o700, exist_ok=True)
            self._directory_fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._directory_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.access(directory, os.W_OK):
                raise ProfilerError(f"cannot write the history to {directory}: it is not writable.")
            # Appended in write order, so that a step of the wall clock does not reorder them.
            self._files = deque(
                (history_file.end, history_file.path, _get_disk_usage(history_file.path))
                for history_file in list_history_files(directory)
            )
        except BlockingIOError:
            raise ProfilerError(
                f"another agent is writing its history to {directory}: give each agent its own --dir."
            ) from None
        except OSError as error:
            raise ProfilerError(f"cannot write the history to {directory}: {error.strerror}.") from None
        self._total_bytes = sum(size for *_, size in self._files)
        if os.path.exists(f"{directory}/{_RUNNING_MARKER_NAME}"):
            log_warning(f"the last agent in {directory} was killed, and its unfinished interval is lost")
        with suppress(OSError):  # ENOSPC is logged when the first report is saved
            os.close(os.open(f"{directory}/{_RUNNING_MARKER_NAME}", os.O_CREAT | os.O_NOFOLLOW, 0o600))

    def close(self) -> None:
        if self._rollup_process:
            self._rollup_process.kill()
            self._rollup_process.wait()
        with suppress(OSError):
            os.unlink(f"{self._directory}/{_RUNNING_MARKER_NAME}")
        os.close(self._directory_fd)

    def add(self, report: Report, max_age: float, max_size: int) -> None:
        if self._unsaved_count:
            report = replace(
                report,
                warnings=(*report.warnings, Diagnostic("reports_not_saved", count=self._unsaved_count)),
            )
        assert report.start is not None and report.duration is not None
        start = f"{datetime.fromtimestamp(report.start, UTC):%Y%m%dT%H%M%S.%fZ}"
        path = (
            f"{self._directory}/{start}-{report.duration * 1000:.0f}ms-{report.view.name}.v{VERSION}.json.gz"
        )
        content = gzip.compress("".join(render_json(report)).encode(), 3, mtime=0)
        size = -(-len(content) // _BLOCK_BYTES) * _BLOCK_BYTES
        try:
            if size > max_size:
                raise OSError(0, f"its size ({size} bytes) exceeds max_size ({max_size} bytes)")
            self._remove_oldest_files(max_age, max_size - size)
            self._write_file(content, path)
        except OSError as error:
            self.error_count += 1
            self._unsaved_count += 1
            self._log_warning(
                f"cannot save {path}: {error.strerror}. That interval is lost, and sampling continues"
            )
            return
        self._unsaved_count = 0
        self._files.append((report.start + report.duration, path, size))
        self._total_bytes += size
        self._update_rollups(int(report.start // _ROLLUP_UPDATE_INTERVAL_S))

    def _update_rollups(self, period_index: int) -> None:
        """Start a process for it once in each period, so that the agent neither pauses nor keeps that memory."""
        if self._rollup_process and self._rollup_process.poll() is None:
            return
        if self._rollup_period_index not in (None, period_index):
            command = [find_interpreter(), "-P", "-m", "bpftrace_perf.agent.rollups", self._directory]
            with suppress(OSError):  # `show` can do without them
                self._rollup_process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
                )
        self._rollup_period_index = period_index

    def _write_file(self, content: bytes, path: str) -> None:
        with suppress(FileNotFoundError):  # a killed agent leaves its temporary file
            os.unlink(f"{self._directory}/{_TEMPORARY_FILE_NAME}")
        with write_atomically(path, 0o600, _TEMPORARY_FILE_NAME) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.fsync(self._directory_fd)

    def _remove_oldest_files(self, max_age: float, max_bytes: int) -> None:
        # Bounded by CLOCK_BOOTTIME, so that a forward step of the wall clock does not expire every file.
        now = min(time.time(), time.clock_gettime(time.CLOCK_BOOTTIME) + self._clock_offset)
        rollups = self._list_rollups()
        max_bytes -= sum(size for *_, size in rollups)
        while self._files and (self._total_bytes > max_bytes or self._files[0][0] < now - max_age):
            end, path, size = self._files.popleft()
            self._total_bytes -= size
            # A roll-up must not keep the data of a removed interval.
            while rollups and (rollups[-1][0] < end or not self._files):
                _, rollup_path, rollup_size = rollups.pop()
                max_bytes += rollup_size
                with suppress(FileNotFoundError):
                    os.unlink(rollup_path)
            with suppress(FileNotFoundError):
                os.unlink(path)

    def _list_rollups(self) -> list[tuple[int, str, int]]:
        """Return the start, path and size of each roll-up, newest first."""
        directory, rollups = f"{self._directory}/{ROLLUP_DIRECTORY}", []
        with suppress(OSError):
            for name in filter(None, map(_ROLLUP_NAME_PATTERN.fullmatch, os.listdir(directory))):
                rollups.append(
                    (int(name[1]), f"{directory}/{name[0]}", _get_disk_usage(f"{directory}/{name[0]}"))
                )
        return sorted(rollups, reverse=True)
