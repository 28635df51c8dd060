"""--verbose and the `bpftrace_perf` logger."""

import logging
import re
import struct
import subprocess
import sys

import pytest

from bpftrace_perf.abi.attr_names import format_attr
from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.cli.commands import commands
from bpftrace_perf.kernel import bpf
from bpftrace_perf.kernel.perf_event import open_event
from tests.tool import PROGRAM, TIMEOUT_S, run_cli


def test_commands_that_open_events_have_the_option():
    names = {
        name
        for name, command in commands.commands.items()
        if not any("--verbose" in parameter.opts for parameter in command.params)
    }
    assert names == {"show", "diff", "fetch-tables", "completion"}


@pytest.mark.parametrize("command", ["profile", "stat"])
def test_attrs_are_printed_on_standard_error(command):
    result = run_cli(command, "--verbose", "-e", "minor-faults", "--", "true")
    # PERF_TYPE_SOFTWARE and PERF_COUNT_SW_PAGE_FAULTS_MIN
    assert re.search(r"debug: perf_event_open\(\{type=1, config=0x5, .*\) = fd \d+", result.stderr)
    assert result.returncode == 0 and "debug: " not in result.stdout


@pytest.mark.parametrize("command", ["profile", "stat"])
def test_logging_is_not_imported_without_the_option(command):
    # Page faults always give samples in ELF files, and so the imports of symbolization.
    arguments = command, "-e", "page-faults", "--", "true"
    result = run_cli(*arguments, program=(sys.executable, "-X", "importtime", *PROGRAM[1:]))
    assert result.returncode == 0 and "debug: " not in result.stderr
    assert not re.search(r"\| +logging$", result.stderr, re.MULTILINE)


def test_fallback_to_the_raw_engine_is_logged():
    script = (
        "from bpftrace_perf import cli, errors\n"
        "from bpftrace_perf.engines import selection\n"
        "def fail(*arguments): raise errors.ProfilerError('cause\\n  remedy')\n"
        "selection.BpfSampler = fail\n"
        "cli.main()"
    )
    result = run_cli("profile", "--verbose", "--", "true", program=(sys.executable, "-c", script))
    assert "falling back to the raw engine: cause\n  remedy" in result.stderr


def test_api_logs_to_a_logger_configured_after_import():
    script = (
        "from bpftrace_perf import api\n"
        "import logging\n"
        "logging.basicConfig(format='%(name)s %(message)s')\n"
        "logging.getLogger('bpftrace_perf').setLevel(logging.DEBUG)\n"
        "api.run('profile', command=['true'], engine='raw')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=TIMEOUT_S)
    assert result.returncode == 0 and "bpftrace_perf perf_event_open({type=1" in result.stderr


def test_rejected_attr_is_logged_with_its_errno(caplog):
    caplog.set_level(logging.DEBUG, "bpftrace_perf")
    with pytest.raises(FileNotFoundError):
        open_event(Attr(1, 0xFFFF, flags=Flag.EXCLUDE_KERNEL), 0, -1)
    assert caplog.messages == [
        "perf_event_open({type=1, config=0xffff, flags=EXCLUDE_KERNEL}, pid=0, cpu=-1, group_fd=-1)"
        " = ENOENT (No such file or directory)"
    ]


def test_unnamed_flags_and_precise_ip_are_formatted():
    attr = Attr(4, flags=Flag.DISABLED | 1 << 50).with_precise_ip(2)
    assert format_attr(attr) == "type=4, config=0x0, flags=DISABLED|0x4000000000000, precise_ip=2"


def test_verifier_log_is_complete_when_it_exceeds_the_first_buffer(caplog):
    caplog.set_level(logging.DEBUG, "bpftrace_perf")
    instruction_count = 40_000
    set_r2, exit_without_r0 = struct.pack("<BBhi", 0xB7, 2, 0, 1), struct.pack("<BBhi", 0x95, 0, 0, 0)
    with pytest.raises((bpf.VerifierError, PermissionError)) as raised:
        bpf.load_program(set_r2 * instruction_count + exit_without_r0, [])
    if raised.type is PermissionError:
        pytest.skip("loading a BPF program needs CAP_BPF")
    [message] = caplog.messages
    assert len(message) > 1 << 20 and "R0 !read_ok" in message
    assert message.count("(b7) r2 = 1") == instruction_count
