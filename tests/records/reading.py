"""Runs the command line on a recording in this process, as interpreter start-up would take longer than the
reading.
"""

import faulthandler
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout

from tests.tool import TIMEOUT_S, Tool

FILE = Tool("file")


def run_in_process(*arguments):
    # The fuzz targets import this module on Python 3.14, which cannot parse cli/.
    from bpftrace_perf.cli.commands import run

    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        faulthandler.dump_traceback_later(TIMEOUT_S, exit=True, file=sys.__stderr__)  # exits on a hang
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                status = run(list(map(str, arguments)))
        finally:
            faulthandler.cancel_dump_traceback_later()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


def read_report(path, by, *options, view="profile"):
    return FILE.parse_report(run_in_process(view, "-i", path, "--format", "json", "--by", by, *options))
