"""Members of globals. The offsets follow from the declarations and the x86-64 ABI."""

import subprocess

import pytest

from tests.lab.data_sources import L1_STORE, data_src
from tests.records.reading import FILE
from tests.symbols.source_code.recordings import (
    BASE,
    read_nm_symbols,
    run_on_recording,
    write_sample_recording,
)

C_FIELDS = {
    "stats": {
        0: "stats.tag",
        1: "stats.(padding)",
        8: "stats.hits",
        23: "stats.misses",
        28: "stats.range.high",
        34: "stats.{whole|halves}",
        36: "stats.{ready|closed}",
        37: "stats.level",
        38: "stats.(padding)",
        40: "stats.mutex",
        79: "stats.mutex",
    },
    "table": {0: "table[][].lock", 32 * 2999: "table[][].lock", 32 * 7 + 12: "table[][].uses"},
    "plain": {80: "plain"},
    "either": {
        0: "either.{key.kind|small|rows[].lock}",
        1: "either.rows[].lock",
        8: "either.{key.id|rows[].uses}",
        32: "either.rows[].lock",
        40: "either.rows[].uses",
    },
    "seen.0": {8: "bump::seen.rows"},
}
CPP_FIELDS = {
    "app::derived": {0: "app::derived._vptr", 16: "app::derived.second", 24: "app::derived.own"},
    "app::shared": {8: "app::shared.own", 16: "app::shared"},
    "app::Pool::spare": {8: "app::Pool::spare.second"},
    "app::pool": {0: "app::pool.taken", 12: "app::pool.lock", 48 + 40: "app::pool.slots[].second"},
    "app::(anonymous namespace)::hidden": {8: "app::_GLOBAL__N_1::hidden.second"},
    "app::next()::state": {0: "app::next()::state.first"},
}


def assert_field_names(program, expected, tmp_path):
    symbol_table = read_nm_symbols(program)
    expected_by_address = {
        symbol_table[name][0] + position: field
        for name, fields in expected.items()
        for position, field in fields.items()
    }
    recording = write_sample_recording(
        tmp_path / "perf.data", program, [{"addr": position} for position in expected_by_address]
    )
    report = FILE.parse_report(
        run_on_recording("profile", recording, "--by", "addr,data", "--format", "json")
    )
    assert {
        int(position, 16) - BASE: name for position, name in report.samples("addr", "data")
    } == expected_by_address


@pytest.mark.parametrize("flags", ["-gdwarf-5", "-gdwarf-4 -gz", "-gdwarf-2 -gstrict-dwarf", "-g -flto"])
def test_c_fields_are_resolved(flags, workloads, tmp_path):
    program = workloads.build(f"fields{flags.replace(' ', '')}", "fields.c", *flags.split(), "-rdynamic")
    assert_field_names(program, C_FIELDS, tmp_path)


def test_cpp_fields_are_resolved(cpp_program, tmp_path):
    assert_field_names(cpp_program, CPP_FIELDS, tmp_path)


def test_rust_fields_are_resolved(rust_program, tmp_path):
    [name] = (name for name in read_nm_symbols(rust_program) if "STATS" in name)
    fields = {0: "hits", 16: "pairs[].1", 24: "last", 32: "last"}
    assert_field_names(
        rust_program,
        {name: {position: f"fields::cache::STATS.{f}" for position, f in fields.items()}},
        tmp_path,
    )


def test_without_dwarf_only_the_variable_is_resolved(workloads, tmp_path):
    assert_field_names(workloads.build("fields-plain", "fields.c", "-O2"), {"stats": {8: "stats"}}, tmp_path)


def test_false_sharing_is_reported_as_two_fields(c_program, tmp_path):
    stats, hitm = read_nm_symbols(c_program)["stats"][0], data_src(lvl="HIT L3", num="L3", snoop="HITM")
    samples = [
        {"tid": tid, "addr": stats + offset, "data_src": source, "weights": (90,)}
        for tid, offset in ((11, 8), (12, 16))
        for source in (hitm, L1_STORE)
    ]
    table = run_on_recording(
        "c2c", write_sample_recording(tmp_path / "perf.data", c_program, samples * 40)
    ).stdout
    assert table.endswith(" (stats.hits, stats.misses): false sharing.\n")


def test_segment_that_patchelf_adds_does_not_hide_the_bss(tool, tmp_path):
    source, program = tmp_path / "zeros.c", tmp_path / "zeros"
    source.write_text(
        "volatile char zeros[64][4096] __attribute__((aligned(4096)));"
        "int main(void) { for (int page = 0; page < 64; page++) zeros[page][0] = 1; }"
    )
    subprocess.run(["gcc", source, "-o", program], check=True)
    subprocess.run(["patchelf", "--set-rpath", "/nowhere" * 1000, program], check=True)
    assert (
        tool.faults("--by", "data", "--where", "symbol == main", "--", program).samples("data")["zeros"] == 64
    )
