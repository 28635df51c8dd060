"""Truncated and corrupt recordings, and files that are not recordings."""

import gzip
from itertools import accumulate

import pytest

from tests.records.reading import FILE, read_report, run_in_process
from tests.records.writer import DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, SampleBit


def assert_one_line_error(result):
    assert (result.returncode, result.stdout) == (1, "")
    assert len(result.stderr.splitlines()) == 1, result.stderr


@pytest.mark.parametrize(("mode", "order"), [("file", "<"), ("pipe", ">")])
def test_truncation_at_any_offset_keeps_complete_records(mode, order, saved):
    writer = PerfDataWriter(order, Event(DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN), attr_size=64)
    del writer.features[12]
    records = [writer.sample(chain=[1] * depth) for depth in (0, 2, 1)]
    content = getattr(writer, mode)(b"".join(records))
    start, *ends = accumulate(map(len, records), initial=content.index(records[0]))
    for truncated_size in range(len(content)):
        result = run_in_process(
            "profile", "-i", saved(content[:truncated_size]), "--by", "pid", "--format", "json"
        )
        if truncated_size < start and result.returncode:
            assert_one_line_error(result)
            continue
        report = FILE.parse_report(result)
        assert report.totals["samples"] == sum(end <= truncated_size for end in ends), truncated_size
        if mode == "file" or (
            truncated_size > start and truncated_size not in ends
        ):  # a pipe may end after any record
            assert report["partial"], truncated_size
            assert "is incomplete" in result.stderr


@pytest.mark.parametrize("kind", [81, 83])
@pytest.mark.parametrize("ending", ["cut", "not zstd", "not a record"])
def test_compressed_records_before_corruption_are_kept(kind, ending, saved):
    writer = PerfDataWriter()
    records = writer.sample() * 10
    data = {
        "cut": writer.compressed(records + writer.sample(), kind, len(records))[:-9],
        "not zstd": writer.compressed(records, kind, 100)
        + writer.record(kind, writer.words(16) * (kind == 83) + b"\xff" * 16),
        "not a record": writer.compressed(records + bytes(16), kind, 1000),
    }[ending]
    report = read_report(saved(writer.pipe(data)), "pid")
    assert (report.totals["samples"], report["partial"]) == (10, True)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"some text\n" * 50,
        b"PERFILE2",
        b"PERFILE2" + bytes(200),
        b"\x7fELF" + bytes(99),
        gzip.compress(b""),
    ],
    ids=["empty", "text", "magic", "zeros", "program", "gzip"],
)
def test_other_file_types_are_rejected(content, saved):
    result = run_in_process("profile", "-i", saved(content))
    assert_one_line_error(result)
    assert "not a perf.data file" in result.stderr


@pytest.mark.parametrize("name", ["", "absent"])
def test_empty_directory_or_missing_file_is_rejected(name, tmp_path):
    assert_one_line_error(run_in_process("profile", "-i", tmp_path / name))


def test_attrs_overlapping_the_data_section_are_rejected(saved):
    """As perf inject 6.1 leaves a file that it made from a pipe: the data starts right after the header."""
    writer = PerfDataWriter()
    content = writer.file(writer.sample() * 10)
    result = run_in_process("profile", "-i", saved(content[:40] + writer.words(104) + content[48:]))
    assert_one_line_error(result)
    assert "perf inject -o -" in result.stderr


def test_pipe_corrupt_from_the_start_is_not_reported_as_empty(saved):
    """perf inject 6.1 writes a file's tracing data into a pipe with no record around it."""
    result = run_in_process(
        "profile", "-i", saved(PerfDataWriter().pipe(b"")[:16] + b"\x17\x08Dtracing0.6\0\0\x08")
    )
    assert_one_line_error(result)
    assert "invalid record header at offset 0x10" in result.stderr


@pytest.mark.parametrize("mode", ["file", "pipe"])
@pytest.mark.parametrize("sample_count", [2, 200_000])  # in the first chunk, and in a later one
def test_invalid_record_header_is_reported_with_its_file_offset(mode, sample_count, saved):
    writer = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE))
    invalid_header = b"\0\0\0\0\xcd\xab\x03\0"
    content = getattr(writer, mode)(writer.sample() * sample_count + invalid_header)
    result = run_in_process("profile", "-i", saved(content), "--by", "pid")
    offset = content.index(invalid_header)
    assert f"invalid record header at offset {offset:#x} (type=0, size=3)" in result.stderr
