"""Inputs over each limit of docs/limits.md, and worst cases just under one, with RLIMIT_AS set."""

import gzip
import io
import json
import lzma
import re
import resource
import struct
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from bpftrace_perf.binary.demangling import demangle
from bpftrace_perf.binary.elf import Segment, read_elf
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.syntax import parse_event
from bpftrace_perf.stat.expression import parse_expression
from bpftrace_perf.symbols.files.debug_files import DebugSearchPaths, attach_debug_files
from bpftrace_perf.unwind.tables import build_unwind_table
from tests.events.table_samples import LINUX, write_files
from tests.fuzz import seeds
from tests.lab.data_sources import RAM_LOAD
from tests.records.reading import read_report, run_in_process
from tests.records.writer import PerfDataWriter, zstd
from tests.tool import run_cli

MEMORY_HEADROOM_BYTES = 512 << 20
MIB = 1 << 20


@contextmanager
def limit_address_space():
    original_limits = resource.getrlimit(resource.RLIMIT_AS)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MEMORY_HEADROOM_BYTES, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original_limits)


def assert_rejected(error_pattern, *arguments):
    with limit_address_space():
        result = run_in_process(*arguments)
    assert (result.returncode in (1, 2), result.stdout) == (True, "")
    assert re.fullmatch(f"bpftrace-perf: .*{error_pattern}.*\n", result.stderr), result.stderr[:1000]
    assert len(result.stderr) < 1000


def write_input(directory, content):
    """If `content` is an integer, create a sparse file of that size."""
    with open(directory / "input", "wb") as file:
        file.truncate(content) if isinstance(content, int) else file.write(content)
    return directory / "input"


def make_zstd_bomb(record):
    """Return a recording that decompresses to 16 GiB."""
    writer = PerfDataWriter()
    frame = zstd.compress(record(writer) * (16 * MIB // len(record(writer))))
    return writer.pipe(writer.record(81, frame) * 1024)


def patch_header_field(offset, value):
    content = (writer := PerfDataWriter()).file(writer.sample())
    return content[:offset] + writer.words(value) + content[offset + 8 :]


RECORDINGS = {
    "bomb of samples": (partial(make_zstd_bomb, PerfDataWriter.sample), "unpacks to far more.*without -z"),
    "bomb of mappings": (partial(make_zstd_bomb, lambda writer: writer.mmap("/a")), "unpacks to far more"),
    "bomb of padding": (
        partial(make_zstd_bomb, lambda writer: writer.record(99, bytes(65000))),
        "unpacks to far more",
    ),
    "size of an event": (partial(patch_header_field, 16, 1 << 62), "list of events is truncated or corrupt"),
    "size of the events": (
        partial(patch_header_field, 32, 1 << 62),
        "list of events is truncated or corrupt",
    ),
    "events": (
        lambda: (writer := PerfDataWriter()).pipe(writer.record(64, writer.attr(writer.events[0])) * 16384),
        "16,384 events",
    ),
    "periods": (
        lambda: (writer := PerfDataWriter()).file(writer.sample(period=2**63 + 5) * 2),
        "periods.*Record again",
    ),
}
REPORTS = {
    "size": (lambda: 3 << 30, "over 2 GB.*fewer keys"),
    "bomb": (lambda: gzip.compress(b" " * MIB) * 1024, "decompresses to over.*gunzip"),
    "nesting": (lambda: b"[" * MIB, "not a complete JSON report.*(recursion|Stack overflow)"),
    "digits": (lambda: b'{"schema": ' + b"9" * MIB + b"}", "digits"),
}
SETTINGS = {
    "size": (1 << 30, "too large.*under 64 KiB"),
    "lists": (b"pids = " + b"[" * 60_000, "nests too deeply"),
    "dotted key": (b"a." * 30_000 + b"a = 1", "200 dots"),
    "tables": (b"dir = " + b"{a." + b"a." * 190 + b"a = 1}", "single value, not a table"),
    "number": (b"max_series = 0x" + b"f" * 60_000, "too large"),
    "views": (b"[[view]]\nldlat=1\n" * 3000, "3000 views"),
    "spaces": (b" " * 60_000 + b"\nfoo = 1", "input:2: foo"),
}
FILTERS = {
    "10 MB": ("pid == 1 or " * 850_000 + "pid == 1", "50,000 characters"),
    "tokens": ("pid=1||" * 600, "2000 tokens"),
    "brackets": ("(" * 1000, "32 deep"),
    "pattern": ("comm ~ " + "[" * 49_000, "1,000 characters"),
    "name": ("x" * 49_000, "unknown field"),
}
_ALIASES = {"MetricName": "m", "Formula": "a+" * 40_000, "Events": [{"Alias": "a", "Name": "b" * 40_000}]}
TABLES = {
    "nesting": ("late/cache.json", "[" * MIB, "not JSON"),
    "aliases": ("late/cache.json", json.dumps([_ALIASES]), "too long once its aliases"),
    "scale": (
        "late/cache.json",
        '[{"MetricName": "m", "MetricExpr": "1", "ScaleUnit": "1e999"}]',
        "ScaleUnit",
    ),
    "nested repeats": ("mapfile.csv", "((.*)*)*x,v1,late,core", "no plain pattern"),
    "many repeats": ("mapfile.csv", ".*" * 50 + "x,v1,late,core", "no plain pattern"),
    "huge repeat": ("mapfile.csv", "a{99999999999},v1,late,core", "no plain pattern"),
}


@pytest.mark.parametrize("case", RECORDINGS)
def test_recording_over_limit_is_rejected(case, tmp_path):
    make_content, error_pattern = RECORDINGS[case]
    assert_rejected(error_pattern, "profile", "-i", write_input(tmp_path, make_content()))


@pytest.mark.parametrize("case", REPORTS)
def test_report_over_limit_is_rejected(case, tmp_path):
    make_content, error_pattern = REPORTS[case]
    assert_rejected(error_pattern, "show", write_input(tmp_path, make_content()))


@pytest.mark.parametrize("case", SETTINGS)
def test_config_over_limit_is_rejected(case, tmp_path):
    content, error_pattern = SETTINGS[case]
    assert_rejected(error_pattern, "agent", "--check", "--config", write_input(tmp_path, content))


@pytest.mark.parametrize("case", FILTERS)
def test_filter_over_limit_is_rejected(case, tmp_path):
    text, error_pattern = FILTERS[case]
    assert_rejected(
        error_pattern, "show", "--where", text, write_input(tmp_path, seeds.read_stored_report("mem"))
    )


@pytest.mark.parametrize("case", TABLES)
def test_event_database_over_limit_is_rejected(case, tmp_path):
    name, content, error_pattern = TABLES[case]
    directory = write_files(tmp_path, LINUX | {name: content})
    assert_rejected(
        error_pattern, "list", "metrics", "--tables", directory, "--cpu-model", "GenuineIntel-6-55-7"
    )


def test_oversized_kallsyms_and_event_file_are_rejected(tmp_path):
    recording = tmp_path / "perf.data"
    recording.write_bytes((writer := PerfDataWriter()).file(writer.sample()))
    assert_rejected(
        "larger than 128 MiB", "profile", "-i", recording, "--kallsyms", write_input(tmp_path, 1 << 40)
    )
    (tmp_path / "input").rename(tmp_path / "events.json")
    assert_rejected("larger than 64 MiB", "list", "events", "--tables", tmp_path)


@pytest.mark.parametrize(
    ("parse", "text", "error_pattern"),
    [
        (parse_expression, "1+" * MIB, "100,000 characters"),
        (parse_expression, "(" * 99_000, "depth exceeds 150"),
        (parse_expression, "-" * 99_000, "depth exceeds 150"),
        (parse_expression, "9" * 99_000 + "x)", "an operator"),
        (partial(parse_event, pmus={}), "mem:" + "a" * MIB + "!", "4,096 characters"),
    ],
    ids=["long", "brackets", "signs", "digits", "event"],
)
def test_formula_or_event_over_limit_is_rejected(parse, text, error_pattern):
    with limit_address_space(), pytest.raises(ProfilerError, match=error_pattern):
        parse(text)


def test_glob_with_many_stars_terminates(tmp_path):
    writer = PerfDataWriter()
    path = write_input(tmp_path, writer.file(writer.mmap("/" + "a" * 4000) + writer.sample(ip=0x1010)))
    for suffix, samples in (("b", 0), ("a", 1)):
        assert (
            read_report(path, "dso", "--where", f"dso ~ {'*a' * 400}*{suffix}").totals["samples"] == samples
        )


@pytest.mark.parametrize(
    ("feature", "start"),
    [*((n, b"") for n in (2, 12, 16, 22, 28, 31)), (22, struct.pack("<6Q", 1, 4096, 1, 0, 0, 1 << 25))],
)
def test_feature_section_with_huge_count_is_ignored(feature, start, tmp_path):
    writer = PerfDataWriter()
    writer.features[feature] = start + b"\xff" * (4 * MIB if start else 1000)
    with limit_address_space():
        assert read_report(write_input(tmp_path, writer.file(writer.sample())), "pid").totals["samples"] == 1


def replace_section(content, name, section):
    elf = read_elf(io.BytesIO(content))
    sections = {key: segment for key, segment in elf.sections.items() if key != ".symtab"}
    sections[name] = Segment(len(content), len(section), 0)
    return elf._replace(sections=sections, reopen=partial(io.BytesIO, content + section))


def test_huge_elf_header_counts_need_little_memory(faults):
    content = bytearray(faults.read_bytes())
    content[56:58] = content[60:62] = b"\xff\xff"
    with limit_address_space():
        sections = read_elf(io.BytesIO(content)).sections
    assert list(sections) == [".eh_frame"]  # like the loader, it ignores invalid section headers


def test_oversized_mini_debug_info_is_ignored(faults):
    content = faults.read_bytes()
    elf = replace_section(content, ".gnu_debugdata", lzma.compress(content + bytes(65 * MIB), preset=0))
    with limit_address_space():
        assert attach_debug_files(elf, DebugSearchPaths(open, [])).symbols is elf.symbols


@pytest.mark.parametrize("step", [b"\x0a", b"\x41"], ids=["changes", "advances"])
def test_oversized_fde_is_skipped(step, faults):
    cie = struct.pack("<II", 12, 0) + b"\x01\0\x01\x78\x10\x0c\x07\x08"
    fde = struct.pack("<IQQ", 20, 0x1000, 1 << 30) + step * 16 * MIB
    elf = replace_section(faults.read_bytes(), ".eh_frame", cie + struct.pack("<I", len(fde)) + fde)
    with limit_address_space():
        assert len(build_unwind_table(elf)) < 10_000


def test_exponential_demangling_is_bounded():
    digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    name = "_Z1fI1aIiE" + "".join(f"S0_IS{digit}_S{digit}_E" for digit in digits[1:]) + "Evv"
    with limit_address_space():
        assert len(demangle(name)) < 1 << 15


def test_corrupt_timestamp_gives_no_duration(tmp_path):
    writer = PerfDataWriter()
    report = read_report(
        write_input(tmp_path, writer.file(writer.sample(time=5) + writer.sample(time=1 << 62))), "pid"
    )
    assert (report["duration"], report.totals["samples"]) == (None, 2)
    assert "timestamps are corrupt" in report["notes"][0]


def test_deeply_nested_metric_references_are_rejected(needs_root, tmp_path):
    formulas = ["page\\-faults", *(f"{'-' * 140}m{n}" for n in range(30))]
    metrics = [{"MetricName": f"m{n}", "MetricExpr": formula} for n, formula in enumerate(formulas)]
    result = run_cli(
        "stat", "-M", "m30", "--tables", write_files(tmp_path, {"m.json": metrics}), "--", "true"
    )
    assert (result.returncode, "m30 is nested too deeply" in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize("view", ["profile", "mem", "stages", "branches", "c2c"])
@pytest.mark.parametrize("output_format", ["table", "json", "html"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_periods_of_zero_give_no_share(view, output_format, tmp_path):
    writer = seeds.make_writer("<")
    sample = writer.sample(
        period=0, weights=(200, 30, 4), data_src=RAM_LOAD, branches=[(1, 2, {"cycles": 3})]
    )
    result = run_in_process(view, "-i", write_input(tmp_path, writer.file(sample)), "--format", output_format)
    assert result.returncode == 0
    assert not re.search(r"\bnan\b|[:,\[] ?NaN[,}\]]", result.stdout)
