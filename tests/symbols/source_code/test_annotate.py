"""Checks `annotate` against objdump, with samples at known instructions."""

import json
import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.engines.file.hazard_files import SIER, encode_sier, make_power_writer
from tests.lab.data_sources import L1_LOAD, L1_STORE, RAM_LOAD, data_src
from tests.records.reading import run_in_process
from tests.symbols.source_code.recordings import (
    find_line_number,
    read_mnemonics,
    read_nm_symbols,
    run_on_recording,
    write_sample_recording,
)
from tests.tool import PAGE_FAULT_OPTIONS
from tests.workloads import SOURCES

OTHER_USER = 54321


def run_annotate(symbol, recording, *options):
    result = run_on_recording(f"annotate {symbol}", recording, "--format", "json", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def compile_sources(directory, *texts):
    for index, text in enumerate(texts):
        (directory / f"{index}.c").write_text(text)
    sources = [f"{index}.c" for index in range(len(texts))]
    subprocess.run(["gcc", "-g", "-fPIE", "-pie", "-o", "program", *sources], cwd=directory, check=True)
    return directory / "program"


def record_main_sample(directory, program):
    return write_sample_recording(
        directory / "perf.data", program, [{"ip": read_nm_symbols(program)["main"][0]}]
    )


def test_live_run_attributes_faults_to_the_store(tool, c_program):
    result = tool.run("annotate", *PAGE_FAULT_OPTIONS, "touch", "--format", "json", "--", c_program)
    document = json.loads(result.stdout)
    assert [int(entry["address"], 16) for entry in document["instructions"]] == list(
        read_mnemonics(c_program, "touch")
    )
    [row], [line] = document["events"][0]["rows"], document["events"][0]["lines"]
    [store] = (entry for entry in document["instructions"] if entry["address"] == row["keys"]["address"])
    assert (row["samples"], line["samples"], line["keys"]["line"]) == (8, 8, find_line_number("the fault"))
    assert store["text"].startswith("movb $1, ")
    assert (store["file"], store["source"]) == (str(SOURCES / "fields.c"), "\t*at = 1; /* the fault */")
    calls = [(call["function"], call["call_line"]) for call in store["inlined"]]
    assert calls == [
        ("poke", find_line_number("the call")),
        ("sweep", find_line_number("sweep(memory, pages)")),
    ]


@pytest.fixture
def addresses(c_program):
    return *list(read_mnemonics(c_program, "bump"))[:2], read_nm_symbols(c_program)["main"][0]


def get_cells(table, address):
    [line] = (line for line in table.splitlines() if f"  {address:x}  " in line)
    return line.partition(f"  {address:x}  ")[0].split()


def test_shares_are_of_the_function_and_weighted_by_period(c_program, addresses, tmp_path):
    samples = [
        {"ip": address, "period": period} for address, period in zip(addresses, (10, 30, 60), strict=True)
    ]
    table = run_on_recording(
        "annotate bump", write_sample_recording(tmp_path / "perf.data", c_program, samples)
    ).stdout
    assert "has 40.0% of the whole" in table
    assert [get_cells(table, address) for address in addresses[:2]] == [["25.0%", "1"], ["75.0%", "1"]]


def test_mem_and_stages_metrics_are_per_instruction(c_program, addresses, tmp_path):
    loads = [
        (addresses[0], L1_LOAD, 4),
        (addresses[0], RAM_LOAD, 12),
        (addresses[1], L1_LOAD, 4),
        (addresses[2], L1_LOAD, 80),
    ]
    samples = [
        {"ip": address, "data_src": source, "weights": (latency,)} for address, source, latency in loads
    ]
    recording = write_sample_recording(tmp_path / "perf.data", c_program, samples)
    cells = get_cells(run_on_recording("annotate bump", recording, "--view", "mem").stdout, addresses[0])
    assert (cells[:3], cells[-4:]) == (["80.0%", "2", "8"], ["RAM", "75%,", "L1", "25%"])
    [event] = run_annotate("bump", recording, "--view", "stages")["events"]
    assert [(row["keys"]["address"], row["latency"]["sum"]) for row in event["rows"]] == [
        (hex(addresses[0]), 16),
        (hex(addresses[1]), 4),
    ]
    assert event["share"] == pytest.approx(0.2)


def test_loads_and_stores_are_not_added_up(c_program, addresses, tmp_path):
    samples = [{"ip": addresses[0], "data_src": source, "weights": (5,)} for source in (L1_LOAD, L1_STORE)]
    [event] = run_annotate(
        "bump", write_sample_recording(tmp_path / "perf.data", c_program, samples), "--view", "mem"
    )["events"]
    assert {row["keys"]["op"]: row["share"] for row in event["rows"]} == {"load": 1, "store": 1}
    assert event["share"] is None


def test_branches_are_counted_at_their_source(c_program, addresses, tmp_path):
    branches = [
        (addresses[1], addresses[2], {flag: 1}) for flag in ("mispred", "predicted", "predicted", "predicted")
    ]
    recording = write_sample_recording(
        tmp_path / "perf.data", c_program, [{"ip": addresses[2], "branches": branches}]
    )
    table = run_on_recording("annotate bump", recording, "--view", "branches").stdout
    assert get_cells(table, addresses[1]) == ["100.0%", "4", "25.0%"]


def test_c2c_view_shows_the_contended_field(c_program, addresses, tmp_path):
    hitm = data_src(lvl="HIT L3", num="L3", snoop="HITM")
    sample = {
        "ip": addresses[0],
        "addr": read_nm_symbols(c_program)["stats"][0] + 8,
        "data_src": hitm,
        "weights": (9,),
    }
    table = run_on_recording(
        "annotate bump",
        write_sample_recording(tmp_path / "perf.data", c_program, [sample] * 3),
        "--view",
        "c2c",
    ).stdout
    cells = get_cells(table, addresses[0])
    assert (cells[:3], cells[-2:]) == (["100.0%", "3", "3"], ["stats.hits", "100%"])


def build_foreign_program(directory, triple, code):
    """Assemble `code`, and add one program header that covers it, because no linker for `triple` is
    installed.
    """
    source = f".globl f\n.type f,@function\n.skip 256\nf:\n{code}\n.size f,.-f\n"
    subprocess.run(
        ["llvm-mc-14", f"-triple={triple}", "-filetype=obj", "-o", directory / "f"],
        input=source.encode(),
        check=True,
    )
    content = bytearray((directory / "f").read_bytes())
    order = "<" if content[5] == 1 else ">"
    struct.pack_into(f"{order}Q", content, 32, len(content))
    struct.pack_into(f"{order}HH", content, 54, 56, 1)
    text = content.index(bytes(256), 64)
    (directory / "f").write_bytes(content + struct.pack(f"{order}II6Q", 1, 5, text, 0, 0, 268, 268, 1))
    return directory / "f"


@pytest.mark.parametrize(
    ("triple", "code"),
    [
        ("aarch64", "ldr x0, [x1]\nb #-4\nret"),
        ("powerpc64le", "ld 3, 8(4)\nb .-4\nblr"),
        ("powerpc64", "ld 3, 8(4)\nb .-4\nblr"),
    ],
)
def test_other_architectures_are_disassembled(triple, code, tmp_path):
    recording = write_sample_recording(
        tmp_path / "perf.data", build_foreign_program(tmp_path, triple, code), [{"ip": 256}]
    )
    texts = [entry["text"] for entry in run_annotate("f", recording)["instructions"]]
    assert [text.split()[0] for text in texts] == [line.split()[0] for line in code.split("\n")]
    assert texts[1].endswith("0x100 <+0x0>")


def test_hazards_view_shows_reasons(tmp_path):
    program = build_foreign_program(tmp_path, "powerpc64le", "ld 3, 8(4)\nnop\nblr")
    samples = [{"ip": 256, "registers": {SIER: encode_sier(1, 1, 4, derat=1)}}]
    recording = write_sample_recording(tmp_path / "perf.data", program, samples, make_power_writer(10))
    [expected] = json.loads(run_on_recording("hazards", recording, "--format", "json").stdout)["events"][0][
        "rows"
    ]
    cells = " ".join(get_cells(run_on_recording("annotate f", recording, "--view", "hazards").stdout, 256))
    assert f"{expected['keys']['hazard_reason']} 100% {expected['keys']['stall_reason']} 100%" in cells


def test_stripped_function_is_annotated_by_offset(c_program, addresses, tmp_path):
    subprocess.run(["strip", "-o", tmp_path / "bare", c_program], check=True)
    document = run_annotate(
        f"bare+{addresses[0]:#x}",
        write_sample_recording(tmp_path / "perf.data", tmp_path / "bare", [{"ip": addresses[1]}]),
    )
    assert [int(entry["address"], 16) for entry in document["instructions"]] == list(
        read_mnemonics(c_program, "bump")
    )
    assert {entry["line"] for entry in document["instructions"]} == {None}
    assert "build with -g" in document["notes"][-1]


def test_long_function_is_shown_around_its_samples(tmp_path):
    program = compile_sources(tmp_path, 'int main() { asm(".rept 1000; nop; .endr"); }')
    recording = write_sample_recording(
        tmp_path / "perf.data", program, [{"ip": read_nm_symbols(program)["main"][0] + 500}]
    )
    assert run_on_recording("annotate main", recording).stdout.count("  nop\n") == 9
    assert sum(entry["text"] == "nop" for entry in run_annotate("main", recording)["instructions"]) == 1000


def test_unknown_and_ambiguous_symbols_are_errors(tmp_path):
    helper = "static int helper() {{ return 1; }}\nint {}() {{ return helper(); }}"
    program = compile_sources(tmp_path, helper.format("main"), "\n" + helper.format("other"))
    listing = subprocess.check_output(["nm", "-n", program], text=True).splitlines()
    first, second = (int(line.split()[0], 16) for line in listing if line.endswith(" helper"))
    recording = write_sample_recording(tmp_path / "perf.data", program, [{"ip": first}, {"ip": second}])
    unknown, ambiguous = (
        run_on_recording("annotate helpr", recording),
        run_on_recording("annotate helper", recording),
    )
    assert (unknown.returncode, ambiguous.returncode) == (1, 1)
    assert "the closest sampled name is 'helper'" in unknown.stderr
    assert (
        f"program+{first:#x}  {program}  0.c:1\n  program+{second:#x}  {program}  1.c:2\n" in ambiguous.stderr
    )
    assert run_annotate(f"program+{second:#x}", recording)["instructions"][0]["file"] == str(tmp_path / "1.c")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-- true", "name a function"),
        ("main -g -- true", "does not take -g"),
        ("main --ldlat 9 -- true", "goes with --view mem"),
        ("main -o out.html -- true", "writes table or json"),
    ],
)
def test_invalid_arguments_are_usage_errors(arguments, message):
    result = run_in_process("annotate", *arguments.split())
    assert result.returncode == 2
    assert message in result.stderr


def test_control_characters_in_source_are_escaped(tmp_path):
    program = compile_sources(tmp_path, '#line 2 "\\033[2J.c"\nint main() {}')
    (tmp_path / "\x1b[2J.c").write_bytes(b"\x0c\nshown \x1b]0;title\x07 \xff\r\n")
    result = run_on_recording("annotate main", record_main_sample(tmp_path, program))
    assert r"\x1b[2J.c:2  shown \x1b]0;title\x07 \xff" + "\n" in result.stdout
    assert "\x1b" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("replace", "warning"),
    [
        (lambda path: None, "not found"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("/dev/zero"), "not a regular file"),
    ],
)
def test_instructions_are_shown_without_their_source(replace, warning, tmp_path):
    program = compile_sources(tmp_path, "int main() {}")
    (tmp_path / "0.c").unlink()
    replace(tmp_path / "0.c")
    document = run_annotate("main", record_main_sample(tmp_path, program))
    first = document["instructions"][0]
    assert (first["text"], first["line"], first["source"]) == ("pushq %rbp", 1, None)
    assert warning in document["notes"][-1]


@pytest.mark.parametrize(("mode", "source"), [(0o640, None), (0o644, "int main() {}")])
def test_root_reads_only_what_the_binarys_owner_can(mode, source, needs_root):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o755)
        program = compile_sources(directory, "int main() {}")
        (directory / "0.c").chmod(mode)
        os.chown(program, OTHER_USER, OTHER_USER)
        for options in ((), ("--source-dir", directory)):
            document = run_annotate("main", record_main_sample(directory, program), *options)
            assert document["instructions"][0]["source"] == source
            assert ("owner may not read it" in "".join(document["notes"])) == (source is None)
    assert (os.geteuid(), os.getegid()) == (os.getuid(), os.getgid())


def test_relocated_binary_needs_source_dir(tmp_path):
    program = compile_sources(tmp_path, "int main() {}")
    recording = record_main_sample(tmp_path, program)
    for directory in ("copy", "links"):
        (tmp_path / directory).mkdir()
    copy = shutil.move(program, tmp_path / "copy")
    shutil.copy(tmp_path / "0.c", tmp_path / "copy")
    (tmp_path / "links/0.c").symlink_to(tmp_path / "0.c")
    option_sets = (), ("--source-dir", tmp_path / "copy"), ("--source-dir", tmp_path / "links")
    documents = [run_annotate("main", recording, "--binary", copy, *options) for options in option_sets]
    assert [entry["instructions"][0]["source"] for entry in documents] == [None, "int main() {}", None]
