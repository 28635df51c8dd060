"""Perf maps as runtimes write them and as users save them."""

import os
import random
from pathlib import Path

import pytest

from bpftrace_perf.binary import perf_map
from bpftrace_perf.binary.perf_map import PerfMap
from tests.columns import make_uint64_array
from tests.records.reading import read_report
from tests.records.writer import PerfDataWriter
from tests.symbols.files import write_recording

PID = 2**22 + os.getpid()  # no process has it


def profile_jit_addresses(directory, ips, *options, by="code"):
    path = write_recording(directory / "perf.data", "//anon", ips, start=0x1000, pid=PID)
    return read_report(path, by, *options)


def test_all_line_formats_are_parsed(tmp_path):
    lines = [
        "\ufeff1000 10 after a byte order mark\r\n",
        "\n  \r\n",
        "0x0000000000002000 0x0000000000000010 void Shop.sell(int, long)\n",
        "  3A00\t1F\tJS:*größe /app/node_modules/@scope/索引.js:1:2  \n",
        "not a line\n4000 10\n4000 0 of no size\n-1 5 negative\n",
        "5000 10 _ZN5store4fillEi\n",
        "ffffffffffffffff ffffffffffffffff past the end\n",
    ]
    content = "".join(lines).encode() + b"6000 10 caf\xe9\n7000 10 half writ"
    (tmp_path / f"perf-{PID}.map").write_bytes(content)
    report = profile_jit_addresses(tmp_path, [0x1000, 0x1010, 0x200F, 0x3A1E, 0x4000, 0x5001, 0x6000, 0x7000])
    assert set(report.samples("code")) == {
        "after a byte order mark",
        "[anon]+0x10",
        "void Shop.sell(int, long)+0xf",
        "JS:*größe /app/node_modules/@scope/索引.js:1:2+0x1e",
        "[anon]+0x3000",
        "store::fill+0x1",
        "caf\\xe9",
        "[anon]+0x6000",
    }
    assert report.event["trust"]["unnamed"] == 3


def test_reused_address_in_a_recording_is_ambiguous(tmp_path):
    (tmp_path / "root/tmp").mkdir(parents=True)
    (tmp_path / f"root/tmp/perf-{PID}.map").write_text(
        "1000 100 old\n1080 100 new\n2000 10 same\n2000 20 same\n"
    )
    report = profile_jit_addresses(
        tmp_path, [0x1000, 0x1090, 0x1100, 0x2000], "--symfs", tmp_path / "root", by="symbol"
    )
    assert report.samples("symbol") == {"old": 1, "[ambiguous]": 1, "new": 1, "same": 1}
    assert report.event["trust"]["ambiguous"] == 1


def test_map_in_tmp_needs_symfs_for_a_foreign_recording(tmp_path):
    map_path = Path(f"/tmp/perf-{PID}.map")
    map_path.write_text("1000 10 local\n")
    try:
        report, trusted_report = (
            profile_jit_addresses(tmp_path, [0x1000]),
            profile_jit_addresses(tmp_path, [0x1000], "--symfs", "/"),
        )
    finally:
        map_path.unlink()
    assert "local" not in report.samples("code") and any(
        "--symfs /" in warning for warning in report["notes"]
    )
    assert trusted_report.samples("code") == {"local": 1}


@pytest.mark.parametrize(
    ("runtime", "flag"),
    [
        ("/usr/bin/node", "--perf-basic-prof"),
        ("/usr/lib/libnode.so.108", "--perf-basic-prof"),
        ("/jdk/lib/server/libjvm.so", "Compiler.perfmap"),
        ("/dotnet/libcoreclr.so", "DOTNET_PerfMapEnabled=1"),
    ],
)
def test_warning_names_the_runtime_flag(tmp_path, runtime, flag):
    writer = PerfDataWriter("<")
    code = "/memfd:doublemapper (deleted)" if "dotnet" in runtime else "//anon"
    records = writer.mmap(runtime, 0x9000, pid=PID), writer.mmap(code, pid=PID), writer.sample(pid=PID)
    (tmp_path / "perf.data").write_bytes(writer.file(b"".join(records)))
    assert [flag in warning for warning in read_report(tmp_path / "perf.data", "symbol")["notes"]] == [True]
    (tmp_path / f"perf-{PID}.map").write_text("1000 10 compiled\n")
    assert read_report(tmp_path / "perf.data", "symbol")["notes"] == []


@pytest.fixture
def growing_map(tmp_path):
    with open(tmp_path / "map", "ab", buffering=0) as write_file, open(tmp_path / "map", "rb") as read_file:
        yield write_file, PerfMap(read_file)


def look_up_names(reader, *addresses):
    reader.read_new_lines()
    return [symbol and (symbol.name or "?") for symbol in reader.find(make_uint64_array(addresses))]


def test_line_is_used_once_it_is_complete(growing_map):
    file, reader = growing_map
    file.write(b"10 8 first\n20 8 sec")
    assert look_up_names(reader, 0x10, 0x20) == ["first", None]
    file.write(b"ond\n")
    assert look_up_names(reader, 0x10, 0x20) == ["first", "second"]


def test_rewritten_map_is_read_again(growing_map):
    file, reader = growing_map
    file.write(b"10 8 first\n")
    assert look_up_names(reader, 0x10) == ["first"]
    file.truncate(0)
    file.write(b"20 8 other\n30 8 longer\n")
    assert look_up_names(reader, 0x10, 0x20) == [None, "other"]


def test_lookup_matches_linear_search(growing_map):
    file, reader = growing_map
    rng, lines, counts = random.Random(0), [], []
    for time in range(30):
        for _ in range(rng.randrange(4)):
            lines.append((rng.randrange(200), rng.randrange(30), rng.choice("abcd")))
            file.write("{:x} {:x} {}\n".format(*lines[-1]).encode())
        reader.record_size(time)
        reader.commit_before(time - 3)
        counts.append(len(lines))
        committed, expected = counts[time - 3] if time >= 3 else 0, []
        for address in range(240):
            before, since = (
                [n for a, size, n in part if a <= address < a + size]
                for part in (lines[:committed], lines[committed:])
            )
            possible = {*before[-1:], *since}
            expected.append("?" if len(possible) > 1 else next(iter(possible), None))
        assert look_up_names(reader, *range(240)) == expected


def test_overlaps_above_the_limit_are_ambiguous(growing_map, monkeypatch):
    monkeypatch.setattr(perf_map, "_MAX_OVERLAPS", 2)
    file, reader = growing_map
    file.write(b"10 8 old\n10 8 new\n10 8 new\n")
    assert look_up_names(reader, 0x10, 0x20) == ["?", None]


def test_only_the_end_of_a_long_map_is_kept(growing_map, monkeypatch):
    monkeypatch.setattr(perf_map, "MAX_MAP_BYTES", 1000)
    file, reader = growing_map
    for first, last in ((0x1000, 0x1400), (0x1400, 0x1410)):
        file.write(b"".join(b"%x 1 f%x\n" % (n, n) for n in range(first, last)))
        assert look_up_names(reader, 0x1000, last - 1) == [None, f"f{last - 1:x}"]
        assert reader.is_truncated and reader.estimate_cache_bytes() < 4000


def test_huge_map_gives_a_warning(tmp_path):
    with open(tmp_path / f"perf-{PID}.map", "wb") as file:
        file.seek(1 << 36)
        file.write(b"\n1000 10 last\n")
    report = profile_jit_addresses(tmp_path, [0x1000])
    assert report.samples("code") == {"last": 1}
    assert any("only the last 64 MiB" in warning for warning in report["notes"])
