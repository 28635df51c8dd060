"""A warning about missing names or stacks has the remedy for that binary."""

import shutil

import pytest

from tests.records.reading import read_report
from tests.symbols.files import BASE, get_command_output, write_recording
from tests.symbols.test_function_names import LOOP, compile_c, read_addresses
from tests.tool import Tool

DPKG_FILES = {
    "var/lib/dpkg/status": "Package: other\nArchitecture: amd64\n\nPackage: tools\nStatus: ok\nArchitecture: amd64\n",
    "var/lib/dpkg/info/other.list": "/.\n/usr/bin/apples\n",
    "var/lib/dpkg/info/tools:amd64.list": "/.\n/bin/app\n",
}
APK_FILES = {
    "lib/apk/db/installed": "P:a\no:a\nF:usr/bin\nR:b\nF:etc\nR:app\n\nP:tools-bin\no:tools\nF:usr/bin\nR:app\n"
}


@pytest.mark.parametrize(
    ("release", "files", "expected_remedy"),
    [
        ("ID=debian", DPKG_FILES, "run `apt install tools-dbgsym`, from the debian-debug archive"),
        ("ID=ubuntu\nID_LIKE=debian", DPKG_FILES, "run `apt install tools-dbgsym`, from ddebs.ubuntu.com"),
        ("ID=alpine", APK_FILES, "run `apk add tools-dbg`"),
        (
            'ID="rocky"\nID_LIKE="rhel centos fedora"',
            {},
            "run `dnf debuginfo-install $(rpm -qf /usr/bin/app)`",
        ),
        ("ID=debian", {}, "build it without -s or strip, or install its debug file"),
    ],
    ids=["debian", "ubuntu", "alpine", "rocky", "unpackaged"],
)
def test_stripped_program_has_its_debug_package_named(tmp_path, release, files, expected_remedy):
    program = compile_c(tmp_path, f"int main(void) {LOOP}")
    address = read_addresses(program)["main"]
    get_command_output("strip", program)
    for name, text in (files | {"etc/os-release": release, "usr/bin/app": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copy(program, tmp_path / "usr/bin/app")
    recording = write_recording(tmp_path / "perf.data", "/usr/bin/app", [BASE + address] * 20)
    notes = read_report(recording, "symbol", "--symfs", tmp_path)["notes"]
    assert notes == [f"no symbols for app: it is stripped; {expected_remedy}"]


@pytest.mark.usefixtures("needs_root")
@pytest.mark.full
def test_binary_in_which_stacks_stop_is_named(tmp_path):
    source = r"""char pages[500 * 4096]; void touch(char *);
        __asm__("touch: .cfi_startproc; .cfi_escape 0x0f, 1, 0x96; movb $1, (%rdi); ret; .cfi_endproc");
        int main(void) { for (int page = 0; page < 500; page++) touch(pages + 4096 * page); }"""
    notes = Tool("bpf").faults("-g", "--", compile_c(tmp_path, source))["notes"]
    assert any(note.startswith("stacks stop in app: build it with") for note in notes)
    assert not any("JVM" in note or "java" in note for note in notes)
