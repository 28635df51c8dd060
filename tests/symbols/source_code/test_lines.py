"""Checks the key `line` and --inline against llvm-symbolizer, and a program with known page faults."""

import json
import os
import random
import re
import shutil
import subprocess
import sys

import pytest
from elftools.elf.elffile import ELFFile

from bpftrace_perf.symbols.source_code import dwarf
from tests.formats.test_pprof import run_pprof
from tests.records.reading import FILE, run_in_process
from tests.symbols.source_code.recordings import (
    BASE,
    find_line_number,
    read_nm_symbols,
    run_on_recording,
    write_sample_recording,
)
from tests.symbols.test_debug_files import run_http_server
from tests.tool import run_cli

FAULT_LINE = f"fields.c:{find_line_number('the fault')}"


def read_profile_report(recording, *options):
    return FILE.parse_report(run_on_recording("profile", recording, "--format", "json", *options))


def make_touch_samples(program):
    start, size, _ = read_nm_symbols(program)["touch"]
    return [{"ip": address} for address in range(start, start + size)]


def read_llvm_frames(program, addresses):
    command = "llvm-symbolizer-14", "--output-style=JSON", "--functions=short", f"--obj={program}"
    output = subprocess.check_output(command, input="\n".join(map(hex, addresses)), text=True)
    for address, json_line in zip(addresses, output.splitlines(), strict=True):
        yield address, json.loads(json_line)["Symbol"]


def symbolize_with_llvm(program, addresses):
    for address, frames in read_llvm_frames(program, addresses):
        name, line = os.path.basename(frames[0]["FileName"]), frames[0]["Line"]
        inlined = [f"{frame['FunctionName']} (inlined)" for frame in reversed(frames[:-1])]
        yield hex(BASE + address), (f"{name}:{line}" if line else "[unknown]", inlined)


def choose_code_addresses(program, count):
    code = [
        range(address, address + size)
        for address, size, kind in read_nm_symbols(program).values()
        if kind in "tTW" and size
    ]
    rng = random.Random(0)
    return sorted(set(map(rng.choice, rng.choices(code, list(map(len, code)), k=count))))


@pytest.mark.parametrize("count", [250, 3000], ids=["drgn", "line tables"])
@pytest.mark.parametrize("fixture_name", ["large_library", "cpp_program", "rust_program"])
def test_lines_and_inlined_frames_match_llvm(fixture_name, count, request, tmp_path):
    program = request.getfixturevalue(fixture_name)
    addresses = choose_code_addresses(program, count)
    recording = write_sample_recording(
        tmp_path / "perf.data", program, [{"ip": address} for address in addresses]
    )
    keys = [
        row["keys"] for row in read_profile_report(recording, "--by", "ip,line", "--inline").event["rows"]
    ]
    expected = dict(symbolize_with_llvm(program, addresses))
    assert {row["ip"]: (row["line"], row["stack"][1:]) for row in keys} == expected
    assert sum(len(inlined) > 1 for _, inlined in expected.values()) > 20


@pytest.mark.parametrize(("fixture_name", "count"), [("large_library", 3000), ("rust_program", 250)])
def test_pprof_has_inlined_code_at_the_line_of_its_call(fixture_name, count, request, tmp_path):
    program = request.getfixturevalue(fixture_name)
    addresses = choose_code_addresses(program, count)
    recording = write_sample_recording(tmp_path / "perf.data", program, [{"ip": ip} for ip in addresses])
    run_on_recording("profile", recording, "-o", tmp_path / "profile.pprof")
    listing = run_pprof(tmp_path / "profile.pprof", "-raw", "-symbolize=none")
    locations = re.findall(r"(?m)^ *\d+: (0x\w+) M=.*:(\d+)(?::0)? s=", listing)
    actual = {int(address, 16): int(line) for address, line in locations}
    assert actual == {address: frames[-1]["Line"] for address, frames in read_llvm_frames(program, addresses)}


def test_live_run_resolves_lines_and_inlined_frames(tool, c_program):
    report = tool.faults("--by", "line,data", "--inline", "--where", f"line == {FAULT_LINE}", "--", c_program)
    assert report.samples("data") == {"paged.first": 3, "paged.second": 5}
    assert {stack[-3:] for stack in report.samples("stack")} == {
        ("touch", "sweep (inlined)", "poke (inlined)")
    }


def test_return_address_has_the_inlined_frames_of_its_call(c_program, tmp_path):
    addresses = [sample["ip"] for sample in make_touch_samples(c_program)]
    fault_address = max(
        int(ip, 16) - BASE
        for ip, (line, _) in symbolize_with_llvm(c_program, addresses)
        if line == FAULT_LINE
    )
    sample = {
        "ip": read_nm_symbols(c_program)["bump"][0],
        "chain": [fault_address + 1, read_nm_symbols(c_program)["main"][0] + 1],
    }
    report = read_profile_report(
        write_sample_recording(tmp_path / "perf.data", c_program, [sample]), "--inline"
    )
    assert list(report.samples("stack")) == [("main", "touch", "sweep (inlined)", "poke (inlined)", "bump")]


def test_srcline_alias_works_and_saved_report_filters_by_line(c_program, tmp_path):
    recording = write_sample_recording(tmp_path / "perf.data", c_program, make_touch_samples(c_program))
    assert "use --by line" in run_on_recording("profile", recording, "--sort", "srcline").stderr
    run_on_recording("profile", recording, "--by", "srcline", "-o", tmp_path / "saved.json")
    shown = run_in_process(
        "show", tmp_path / "saved.json", "--where", f"line == {FAULT_LINE}", "--format", "json"
    )
    assert list(FILE.parse_report(shown).samples("line")) == [FAULT_LINE]


def test_top_shows_lines(needs_root, c_program):
    result = run_cli(
        "top", "--batch", "-e", "page-faults", "-c", 1, "--by", "line", "--limit", 99, "--", c_program
    )
    assert FAULT_LINE in result.stdout


def test_without_dwarf_lines_are_unknown_and_the_report_says_why(workloads, tmp_path):
    program = workloads.build("fields-plain", "fields.c", "-O2")
    report = read_profile_report(
        write_sample_recording(tmp_path / "perf.data", program, make_touch_samples(program)), "--by", "line"
    )
    assert list(report.samples("line")) == ["[unknown]"]
    assert "lines are unknown in fields-plain: no DWARF was found; build with -g" in report["notes"][0]


def test_missing_source_extra_is_reported(c_program, tmp_path):
    recording = write_sample_recording(
        tmp_path / "perf.data", c_program, [{"addr": read_nm_symbols(c_program)["stats"][0]}]
    )
    script = (
        "import sys; sys.modules.update(drgn=None, capstone=None); from bpftrace_perf.cli import main; main()"
    )
    for command in ("profile --by line", "profile --inline", "annotate touch"):
        result = run_cli(*command.split(), "-i", recording, program=(sys.executable, "-c", script))
        assert (result.returncode, result.stdout) == (1, "")
        assert "pip install '.[source]'" in result.stderr
    options = "profile", "--by", "data", "-i", recording, "--symfs", "/", "--format", "json"
    assert FILE.parse_report(run_cli(*options, program=(sys.executable, "-c", script))).samples("data") == {
        "stats.tag": 1
    }


@pytest.mark.parametrize("section", [".debug_info", ".debug_abbrev", ".debug_line", ".debug_rnglists"])
def test_corrupt_dwarf_does_not_affect_symbols(section, c_program, tmp_path):
    with open(c_program, "rb") as file:
        header = ELFFile(file).get_section_by_name(section).header
    symbol_table = read_nm_symbols(c_program)
    samples = [sample | {"addr": symbol_table["stats"][0]} for sample in make_touch_samples(c_program)]
    for seed in range(3):
        content, rng = bytearray(c_program.read_bytes()), random.Random(seed)
        for _ in range(4 ** (seed + 1)):
            content[header.sh_offset + rng.randrange(header.sh_size)] = rng.randrange(256)
        (tmp_path / "corrupt").write_bytes(content)
        recording = write_sample_recording(tmp_path / "perf.data", tmp_path / "corrupt", samples)
        report = read_profile_report(recording, "--by", "symbol,line,data", "--inline")
        assert report.samples("symbol") == {"touch": len(samples)}
        assert not any(line.endswith(":0") for line in report.samples("line"))
        assert run_on_recording("annotate touch", recording).returncode == 0


def test_worker_timeout_affects_only_lines(c_program, tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text("import time\ndef DwarfReader(file): time.sleep(1000)\n")
    monkeypatch.syspath_prepend(tmp_path)
    recording = write_sample_recording(tmp_path / "perf.data", c_program, make_touch_samples(c_program))
    dwarf.LINES_WORKER.stop()
    with monkeypatch.context() as patch:
        patch.setattr(dwarf, "TIMEOUT_S", 1)
        patch.setattr(dwarf.LINES_WORKER, "_module", "stuck")
        report = read_profile_report(recording, "--by", "line")
    assert list(report.samples("line")) == ["[unknown]"]
    assert "timed out after 1 s" in report["notes"][0]
    assert FAULT_LINE in read_profile_report(recording, "--by", "line").samples("line")


def test_missing_supplement_is_requested_once(c_program, tmp_path):
    program = shutil.copy(c_program, tmp_path / "linked")
    (tmp_path / "link").write_bytes(b"/nowhere/common.debug\0" + bytes(range(20)))
    subprocess.run(["objcopy", f"--add-section=.gnu_debugaltlink={tmp_path}/link", program], check=True)
    recording = write_sample_recording(tmp_path / "perf.data", program, make_touch_samples(program))
    with run_http_server(lambda request, _: request.send_error(404)) as (url, requested_paths):
        environment = os.environ | {"DEBUGINFOD_URLS": url, "XDG_CACHE_HOME": str(tmp_path), "no_proxy": "*"}
        result = run_cli("profile", "--by", "line", "-i", recording, "--symfs", "/", env=environment)
    assert "needs the dwz supplement 'common.debug'" in result.stderr
    assert requested_paths == [f"/buildid/{bytes(range(20)).hex()}/debuginfo"]


def test_lines_of_32_bit_program_match_llvm(tmp_path):
    source, program = tmp_path / "small.c", tmp_path / "small"
    source.write_text("static void set(volatile int *at) {\n*at = 1; }\nvoid touch(int *at) {\nset(at); }\n")
    subprocess.run(["gcc", "-m32", "-g", "-O2", "-nostdlib", "-shared", source, "-o", program], check=True)
    samples = make_touch_samples(program)
    report = read_profile_report(
        write_sample_recording(tmp_path / "perf.data", program, samples), "--by", "ip,line", "--inline"
    )
    actual = {ip: (line, list(stack[1:])) for ip, line, stack in report.samples("ip", "line", "stack")}
    assert actual == dict(symbolize_with_llvm(program, [sample["ip"] for sample in samples]))
    assert ("small.c:2", ["set (inlined)"]) in actual.values()
