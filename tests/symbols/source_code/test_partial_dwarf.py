"""A program of which only some compilation units have DWARF."""

import subprocess

import pytest

from tests.symbols.source_code.recordings import read_nm_symbols, write_sample_recording
from tests.symbols.source_code.test_lines import read_profile_report


@pytest.mark.parametrize("has_aranges", [True, False])
def test_lines_are_found_after_many_addresses_without_a_unit(tmp_path, has_aranges):
    (tmp_path / "plain.c").write_text('void plain(void) { asm(".fill 100, 1, 0x90"); }\n')
    (tmp_path / "main.c").write_text("int main(void) { return 0; }\n")
    build = "gcc -c plain.c && gcc -g plain.o main.c -o program"
    build += "" if has_aranges else " && objcopy -R .debug_aranges program"
    subprocess.run(build, shell=True, check=True, cwd=tmp_path)
    symbols = read_nm_symbols(tmp_path / "program")
    addresses = [*range(symbols["plain"][0], symbols["plain"][0] + 100), symbols["main"][0]]
    assert addresses == sorted(addresses)
    samples = [{"ip": address} for address in addresses]
    recording = write_sample_recording(tmp_path / "perf.data", tmp_path / "program", samples)
    assert read_profile_report(recording, "--by", "line").samples("line") == {"[unknown]": 100, "main.c:1": 1}
