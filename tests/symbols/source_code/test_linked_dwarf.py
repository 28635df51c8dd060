"""Lines and inlined frames with split DWARF, and with the DWARF of code that the linker discarded."""

import os
import shutil

import pytest

from tests.symbols.files import get_command_output
from tests.symbols.source_code.recordings import read_nm_symbols, write_sample_recording
from tests.symbols.source_code.test_lines import read_profile_report, symbolize_with_llvm
from tests.workloads import SOURCES

RUSTC = shutil.which("rustc") or os.path.expanduser("~/.cargo/bin/rustc")


def list_addresses(program, pattern=""):
    return sorted(
        {
            address
            for name, (start, size, kind) in read_nm_symbols(program).items()
            if kind in "tTW" and pattern in name
            for address in range(start, start + size, 3)
        }
    )


def read_frames(program, addresses):
    recording = write_sample_recording(
        program.parent / "perf.data", program, [{"ip": ip} for ip in addresses]
    )
    report = read_profile_report(recording, "--by", "ip,line", "--inline")
    frames = {ip: (line, list(stack[1:])) for ip, line, stack in report.samples("ip", "line", "stack")}
    return frames, report["notes"]


@pytest.mark.parametrize(
    "flags",
    [
        "-gdwarf-5",
        "-gdwarf-4 -fuse-ld=lld -gz",
        pytest.param("-gdwarf-3 -fuse-ld=gold", marks=pytest.mark.full),
        pytest.param("-gsplit-dwarf", marks=pytest.mark.full),
    ],
)
def test_discarded_code_has_no_lines(tmp_path, flags):
    (tmp_path / "app.c").write_text(
        "volatile long total; static inline void never_run(int n) { total += n * total; } void dropped(void) {\n"
        + "".join(f"never_run({index});\n" for index in range(500))
        + '}\n#line 1 "hot.c"\nstatic inline void add(int n) { total += n; }\n'
        "void hot(void) { add(1); add(2); add(3); }\n"
        "int main(void) { void (*volatile call)(void) = hot; call(); }\n"
    )
    options = "-O1", "-g", "-fPIE", "-pie", "-ffunction-sections", "-Wl,--gc-sections", *flags.split()
    get_command_output("gcc", *options, "app.c", "-o", "app", cwd=tmp_path)
    frames, _ = read_frames(tmp_path / "app", list_addresses(tmp_path / "app", "hot"))
    actual = {(line, *inlined) for line, inlined in frames.values()}
    assert actual - {("hot.c:2",)} == {("hot.c:1", "add (inlined)")}


@pytest.mark.parametrize(
    ("command", "packager"),
    [
        ("gcc -O2 -g -gsplit-dwarf fields.c", None),
        ("gcc -O2 -gdwarf-4 -gsplit-dwarf fields.c", "dwp"),
        ("rustc -O -g -Csplit-debuginfo=packed fields.rs", None),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("rustc -O -g -Csplit-debuginfo=unpacked fields.rs", None),
                ("g++ -O2 -g -gsplit-dwarf -fdebug-types-section fields.cpp", None),
                ("g++ -O2 -gdwarf-4 -gsplit-dwarf fields.cpp", "dwp"),
            ]
        ),
    ],
)
def test_split_dwarf_gives_the_frames_of_plain_dwarf(tmp_path, command, packager):
    compiler, *flags, source = command.split()
    compiler, pattern = (RUSTC, "fields") if compiler == "rustc" else (compiler, "")
    get_command_output(compiler, *flags, SOURCES / source, "-o", "app", cwd=tmp_path)
    addresses = list_addresses(program := tmp_path / "app", pattern)
    if source.endswith(".rs"):  # the option changes the layout of the code
        expected = dict(symbolize_with_llvm(program, addresses))
    else:
        get_command_output(
            compiler, *flags, "-gno-split-dwarf", SOURCES / source, "-o", "plain", cwd=tmp_path
        )
        expected = dict(symbolize_with_llvm(tmp_path / "plain", addresses))
    if packager:
        get_command_output(packager, "-e", "app", cwd=tmp_path)
        for path in tmp_path.glob("*.dwo"):
            path.unlink()
    assert read_frames(program, addresses)[0] == expected
    assert any(inlined for _, inlined in expected.values())


def test_dwo_file_of_another_build_is_reported(tmp_path):
    for level in ("-O2", "-O1"):
        get_command_output(
            "gcc", level, "-g", "-gsplit-dwarf", SOURCES / "fields.c", "-o", "app", cwd=tmp_path
        )
        shutil.move(tmp_path / "app", tmp_path / f"app{level}")
    frames, notes = read_frames(tmp_path / "app-O2", list_addresses(tmp_path / "app-O2", "touch"))
    assert all(line.startswith("fields.c:") and not inlined for line, inlined in frames.values())
    assert "app-fields.dwo', which is missing or of another build" in notes[0]
