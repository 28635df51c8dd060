"""Runs the command line as a user does, and reads its JSON."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

ENGINES = ("bpf", "raw")
REPOSITORY = Path(__file__).parent.parent
PROGRAM = (sys.executable, "-m", "bpftrace_perf")
PAGE_FAULT_OPTIONS = ("-e", "page-faults", "-c", "1")
TIMEOUT_S = 120  # reached only if a test hangs


@contextmanager
def start_process(*command, **options):
    """Start `command` with pipes in a new session, and kill its process group on exit."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    arguments = list(map(str, command))
    with subprocess.Popen(arguments, text=True, start_new_session=True, **pipes | options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_exit(process, input=None):
    stdout, stderr = process.communicate(input, TIMEOUT_S)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_cli(*arguments, program=PROGRAM, **options):
    with start_process(*program, *arguments, **options) as process:
        return wait_for_exit(process)


def make_program_with_compiler(python, **settings):
    """The command line, with bcc taken from this Python alone. `settings` replace the compiler's constants."""
    settings["_INTERPRETERS"] = [str(python)]
    script = (
        "from bpftrace_perf import cli; from bpftrace_perf.engines.bpf import compiler; "
        f"vars(compiler).update({settings!r}); cli.main()"
    )
    return sys.executable, "-c", script


def send_input(process, text="\n"):
    process.stdin.write(text)
    process.stdin.flush()


def read_until(stream, text):
    """Read up to the end of `text`, unbuffered, so that later reads of `stream` get the rest."""
    received = b""
    while not received.endswith(text.encode()):
        assert select.select([stream], [], [], TIMEOUT_S)[0], f"no {text!r} in {received!r}"
        byte = os.read(stream.fileno(), 1)
        assert byte, f"no {text!r} in {received!r}"
        received += byte
    return received.decode()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.01)


class Report(dict):
    """A JSON report. The shortcuts are for one that has a single event."""

    @property
    def event(self):
        [event] = self["events"]
        return event

    @property
    def totals(self):
        return self.event["totals"]

    def samples(self, *keys, event=None, **key_filter):
        """Samples by the values of `keys`, in the rows whose other keys match `key_filter`."""
        counts = Counter()
        for row in (self.event if event is None else self["events"][event])["rows"]:
            if key_filter.items() <= row["keys"].items():
                values = [row["keys"][key] for key in keys]
                values = tuple(tuple(value) if isinstance(value, list) else value for value in values)
                counts[values if keys[1:] else values[0]] += row["samples"]
        return counts


class Tool(NamedTuple):
    engine: str
    program: tuple = PROGRAM

    def with_wrapper(self, *wrapper):
        return self._replace(program=(*wrapper, *self.program))

    def start(self, view, *arguments, **options):
        return start_process(*self.program, view, "--engine", self.engine, *arguments, **options)

    def run(self, view, *arguments, **options):
        with self.start(view, *arguments, **options) as process:
            return wait_for_exit(process)

    def report(self, view, *arguments, **options):
        return self.parse_report(self.run(view, "--format", "json", *arguments, **options))

    def faults(self, *arguments, **options):
        """Return the report of a run that samples every page fault."""
        return self.report("profile", *PAGE_FAULT_OPTIONS, *arguments, **options)

    def start_faults(self, *arguments, **options):
        return self.start("profile", "--format", "json", *PAGE_FAULT_OPTIONS, *arguments, **options)

    @contextmanager
    def attached(self, *arguments):
        """Counts a running target's faults from the start of the block until wait_for_exit()."""
        with self.start_faults(*arguments, "--", "sh", "-c", "echo sampling; exec cat") as process:
            read_until(process.stderr, "sampling\n")
            yield process

    def parse_report(self, result, status=0):
        """Parse the JSON report in `result`, and assert the invariants of every report."""
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        report = Report(json.loads(result.stdout))
        assert report["schema"] == 1
        for event in report["events"]:
            assert event["engine"] == self.engine
            assert sum(row["samples"] for row in event["rows"]) == event["totals"]["samples"]
        return report
