"""The keys `type`, `field` and `typeoff`. Expected members follow from the workloads' source."""

import json
import os
import re
import shutil
import subprocess
from functools import cache, partial

import pytest
from elftools.elf.elffile import ELFFile

from bpftrace_perf import api
from bpftrace_perf.symbols.source_code import data_types
from tests.lab.data_sources import L1_STORE, data_src
from tests.records.reading import FILE
from tests.symbols.source_code import recordings
from tests.symbols.source_code.recordings import BASE, run_on_recording
from tests.tool import Report, run_cli
from tests.workloads import SOURCES

write_sample_recording = partial(recordings.write_sample_recording, precise_ip=2)
UNKNOWN = "[unknown]"
# The member that the last load of each function reads.
C_FIELDS = {
    "chase": "node.next",
    "follow_members": "payload.weight",
    "follow_global": "table.counts[]",
    "index_global": "cell.second",
    "index_pointer": "cell.third",
    "index_flexible": "packet.words",
    "read_stack": "cell.second",
    "reload_spill": "payload.tag",
    "use_switch": "payload.weight",
    "cast_void": UNKNOWN,
    "cast_array": UNKNOWN,
    "cast_container": UNKNOWN,
    "merge_types": UNKNOWN,
}
RUST_FIELDS = {
    "sum_list": "types::Node.next",
    "index_vector": "types::Point.y",
    "index_slice": "types::Point.z",
}


@pytest.fixture(scope="session")
def build_program(tmp_path_factory):
    @cache
    def build(command):
        compiler, source, *flags = command.split()
        directory = tmp_path_factory.mktemp("types")
        defaults = ["-O", "-g"] if compiler == "rustc" else ["-O2", "-g", "-fPIE", "-pie", "-pthread"]
        subprocess.run(
            [compiler, *defaults, *flags, SOURCES / source, "-o", "app"], cwd=directory, check=True
        )
        return directory / "app"

    return build


def find_last_load(program, function, index=-1):
    """Return the address of the last `mov` to a register in `function` whose operand has a base or index register."""
    command = ["objdump", "-Mintel", "--no-show-raw-insn", f"--disassemble={function}", program]
    listing = subprocess.check_output(command, text=True)
    loads = re.findall(
        r"(\w+):\tmov(?:sx)? +r\w+,\w+ PTR (?:fs:)?\[(?!rip)(?!r\w+\*8\+0x\w+\]\n.*jmp)", listing
    )
    return int(loads[index], 16)


def resolve_last_loads(program, functions, tmp_path, key="field"):
    addresses = {find_last_load(program, function): function for function in functions}
    recording = write_sample_recording(tmp_path / "perf.data", program, [{"ip": ip} for ip in addresses])
    report = FILE.parse_report(
        run_on_recording("profile", recording, "--by", f"ip,{key}", "--format", "json")
    )
    return {addresses[int(ip, 16) - BASE]: value for ip, value in report.samples("ip", key)}


@pytest.mark.parametrize(
    "command",
    [
        "gcc types.c",
        "clang types.c",
        "gcc types.c -gdwarf-4 -gz -fno-omit-frame-pointer -DFRAME_CLOBBER=",
        "clang types.c -gdwarf-4 -fno-omit-frame-pointer -DFRAME_CLOBBER=",
        "gcc types.c -gsplit-dwarf",
        *(
            pytest.param(command, marks=pytest.mark.full)
            for command in (
                "gcc types.c -fno-pie -no-pie",
                "gcc types.c -gdwarf-4 -gsplit-dwarf",
                "gcc types.c -fdebug-types-section",
                "gcc types.c -gdwarf-4 -fdebug-types-section",
                "gcc types.c -flto -rdynamic",
                "clang types.c -gsplit-dwarf",
            )
        ),
    ],
)
def test_c_accesses_get_their_member_or_none(command, build_program, tmp_path):
    assert resolve_last_loads(build_program(command), C_FIELDS, tmp_path) == C_FIELDS


@pytest.mark.parametrize(
    "command",
    [
        "gcc types.c",
        "clang types.c",
        "gcc types.c -fPIC -shared",
        *(
            pytest.param(command, marks=pytest.mark.full)
            for command in (
                "clang types.c -fPIC -shared",
                "gcc types.c -fPIC -shared -ftls-model=initial-exec",
                "gcc types.c -fPIC -shared -ftls-model=local-dynamic",
            )
        ),
    ],
)
def test_thread_local_variables_and_those_behind_the_got_get_their_member(command, build_program, tmp_path):
    expected = {name: C_FIELDS[name] for name in ("follow_global", "index_global")}
    expected["index_thread_local"] = "cell.third"
    assert resolve_last_loads(build_program(command), expected, tmp_path) == expected


def test_spill_slot_has_the_type_of_its_pointer(build_program, tmp_path):
    program = build_program("gcc types.c")
    address = find_last_load(program, "reload_spill", -2)
    recording = write_sample_recording(tmp_path / "perf.data", program, [{"ip": address}])
    report = FILE.parse_report(
        run_on_recording("profile", recording, "--by", "type,field", "--format", "json")
    )
    assert list(report.samples("type", "field")) == [("struct payload *", "(spill slot)")]


@pytest.mark.parametrize("precise_ip", [0, 1])
def test_imprecise_event_has_no_types(precise_ip, build_program, tmp_path):
    program = build_program("gcc types.c")
    samples = [{"ip": find_last_load(program, "chase")}]
    recording = write_sample_recording(tmp_path / "perf.data", program, samples, precise_ip=precise_ip)
    result = run_on_recording("profile", recording, "--by", "type", "--format", "json")
    assert list(FILE.parse_report(result).samples("type")) == [UNKNOWN]
    assert "add :pp" in result.stderr


def test_cached_types_need_no_worker_until_the_file_changes(build_program, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program = shutil.copy(build_program("gcc types.c"), tmp_path / "app")
    assert resolve_last_loads(program, ["chase"], tmp_path) == {"chase": "node.next"}
    monkeypatch.setattr(data_types, "request_with_split_units", lambda *_: ([None], ""))
    assert resolve_last_loads(program, ["chase"], tmp_path) == {"chase": "node.next"}
    os.utime(program, ns=(0, 0))
    assert resolve_last_loads(program, ["chase"], tmp_path) == {"chase": UNKNOWN}


def test_default_report_skips_rare_instructions_after_its_timeout(build_program, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("_COLD_TIMEOUT_S", "_MAX_SMALL_FILE_BYTES", "_MIN_WARNED_SAMPLES"):
        monkeypatch.setattr(data_types, name, 0)
    program = build_program("gcc types.c")
    samples = [
        {"ip": find_last_load(program, name), "data_src": L1_STORE}
        for name in ["chase"] * 9 + ["reload_spill"]
    ]
    recording = write_sample_recording(tmp_path / "perf.data", program, samples)
    assert "10% of the samples are at rare instructions" in run_on_recording("c2c", recording).stderr
    result = run_on_recording("profile", recording, "--by", "field")
    assert "payload.tag" in result.stdout and "rare" not in result.stderr


def test_rust_accesses_get_their_member(build_program, tmp_path):
    assert resolve_last_loads(build_program("rustc types.rs"), RUST_FIELDS, tmp_path) == RUST_FIELDS


_UNROLLED_RUST_LOOP = """
#[derive(Clone)] struct Row { _unused: [u64; 15], score: u64 }
#[inline(never)] fn sum_rows(rows: &Vec<Row>, count: u64) -> u64 {
    let (mut sum, mut seed) = (0u64, 1u64);
    for _ in 0..count {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1 + sum);
        sum += rows[(seed >> 30) as usize % rows.len()].score;
    }
    sum
}
fn main() { println!("{}", sum_rows(&std::hint::black_box(vec![Row { _unused: [0; 15], score: 0 }; 9]), 2000000)); }
"""


@pytest.mark.full
def test_argument_has_its_type_in_every_copy_of_an_unrolled_loop(build_program, tmp_path):
    """rustc gives the slice a location in only some of the copies."""
    (source := tmp_path / "rows.rs").write_text(_UNROLLED_RUST_LOOP)
    program = build_program(f"rustc {source}")
    listing = subprocess.check_output(["objdump", "-dC", "-Mintel", program], text=True)
    body = listing.partition("<rows::sum_rows>:")[2].partition("\n\n")[0]
    samples = [{"ip": int(ip, 16)} for ip in re.findall(r"(\w+):\t.*\*1\+0x78\]", body)]
    recording = write_sample_recording(tmp_path / "perf.data", program, samples)
    report = FILE.parse_report(run_on_recording("profile", recording, "--by", "field", "--format", "json"))
    assert report.samples("field") == {"rows::Row.score": len(samples)}


def test_type_and_typeoff_are_spelled_as_in_perf(build_program, tmp_path):
    program = build_program("gcc types.c")
    assert resolve_last_loads(program, ["chase"], tmp_path, "type") == {"chase": "struct node"}
    assert resolve_last_loads(program, ["chase", "reload_spill"], tmp_path, "typeoff") == {
        "chase": "struct node +0x78 (next)",
        "reload_spill": "struct payload +0 (tag)",
    }


def test_types_come_from_a_separate_compressed_debug_file_and_its_dwz_supplement(build_program, tmp_path):
    for name in ("app", "twin"):
        shutil.copy(build_program("gcc types.c"), tmp_path / name)
    for command in (
        f"dwz -m {tmp_path}/common.debug app twin",
        "objcopy --only-keep-debug --compress-debug-sections app app.debug",
        "objcopy --strip-debug --add-gnu-debuglink=app.debug app",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True)
    assert resolve_last_loads(tmp_path / "app", C_FIELDS, tmp_path) == C_FIELDS


def test_without_dwarf_types_are_unknown_and_the_report_says_why(build_program, tmp_path):
    program = tmp_path / "app"
    subprocess.run(["objcopy", "--strip-debug", build_program("gcc types.c"), program], check=True)
    recording = write_sample_recording(
        tmp_path / "perf.data", program, [{"ip": find_last_load(program, "chase")}]
    )
    report = FILE.parse_report(run_on_recording("profile", recording, "--by", "type", "--format", "json"))
    assert report.samples("type") == {UNKNOWN: 1}
    assert any(note.startswith("types are unknown in app: no DWARF") for note in report["notes"])


def test_a_type_that_refers_to_itself_costs_only_its_own_names(build_program, tmp_path):
    original = build_program("gcc types.c")
    content = bytearray(original.read_bytes())
    with open(original, "rb") as file:
        elf = ELFFile(file)
        [unit] = elf.get_dwarf_info().iter_CUs()
        typedefs = (die for die in unit.iter_DIEs() if die.tag == "DW_TAG_typedef")
        [die] = (die for die in typedefs if die.attributes["DW_AT_name"].value == b"entry_t")
        start = elf.get_section_by_name(".debug_info")["sh_offset"] + die.attributes["DW_AT_type"].offset
    content[start : start + 4] = die.offset.to_bytes(4, "little")
    (tmp_path / "app").write_bytes(content)
    expected = {"chase": "node.next", "index_global": "cell.second", "reload_spill": UNKNOWN}
    assert resolve_last_loads(tmp_path / "app", expected, tmp_path) == expected


@pytest.fixture
def chase_recording(build_program, tmp_path):
    """300 loads of node.next, at offset 120, and 100 of payload.weight."""
    program = build_program("gcc types.c")
    samples = [{"ip": find_last_load(program, "chase")}] * 300 + [
        {"ip": find_last_load(program, "use_switch")}
    ] * 100
    return write_sample_recording(tmp_path / "perf.data", program, samples)


def test_where_selects_a_type(chase_recording):
    options = "--by", "field", "--where", 'type == "struct payload"', "--format", "json"
    assert FILE.parse_report(run_on_recording("profile", chase_recording, *options)).samples("field") == {
        "payload.weight": 100
    }


def test_annotate_lists_members_with_offsets_cache_lines_and_costs(chase_recording):
    lines = run_on_recording("annotate", chase_recording, "--type", "node").stdout.splitlines()
    assert any("struct node (128 bytes)" in line and "has 75.0% of the whole" in line for line in lines)
    assert [" ".join(line.split()) for line in lines[-6:]] == [
        "0 8 key: long int",
        "8 112 unused: char[112]",
        "--- cache line 1, from offset 64 ---",
        "100.0% 300 120 8 next: struct node *",
        "",
        "The hot member is next 100%.",
    ]


def test_annotate_json_and_api_agree(chase_recording):
    document = json.loads(
        run_on_recording("annotate", chase_recording, "--type", "node", "--format", "json").stdout
    )
    assert [(member["field"], member["offset"], member["cacheline"]) for member in document["members"]] == [
        ("key", 0, 0),
        ("unused", 8, 0),
        ("next", 120, 1),
    ]
    assert [(row["keys"], row["samples"]) for row in document["events"][0]["rows"]] == [
        ({"field": "next"}, 300)
    ]
    annotation = api.annotate(type="struct node", input=chase_recording, symfs="/")
    assert json.loads(annotation.render("json"))["events"] == document["events"]


def test_annotate_names_the_sampled_types_if_the_name_has_no_samples(chase_recording):
    result = run_on_recording("annotate", chase_recording, "--type", "nod")
    assert result.returncode and "The hottest types are struct node, struct payload." in result.stderr


@pytest.fixture
def shared_members_recording(build_program, tmp_path):
    """Two threads update `left` and `right` of an object that no variable's symbol covers."""
    program, hitm = build_program("gcc shared_members.c"), data_src(lvl="HIT L3", num="L3", snoop="HITM")
    samples = []
    for tid, function, offset in ((11, "count_left", 8), (12, "main", 16)):
        listing = subprocess.check_output(
            ["objdump", "--no-show-raw-insn", f"--disassemble={function}", program]
        )
        ip = int(re.search(rb"(\w+):\tlock", listing)[1], 16)
        access = {"tid": tid, "ip": ip, "addr": (1 << 30) + offset, "weights": (90,)}
        samples += [access | {"data_src": source} for source in (hitm, L1_STORE)] * 40
    return write_sample_recording(tmp_path / "perf.data", program, samples)


def test_c2c_names_falsely_shared_members_by_default(shared_members_recording, tmp_path):
    finding = " (counters.left, counters.right): false sharing.\n"
    assert run_on_recording("c2c", shared_members_recording).stdout.endswith(finding)
    run_on_recording("c2c", shared_members_recording, "-o", tmp_path / "saved.json")
    assert api.load(tmp_path / "saved.json").render("table").endswith(finding)


def test_annotate_shows_holes_and_falsely_shared_members(shared_members_recording):
    table = run_on_recording(
        "annotate", shared_members_recording, "--type", "counters", "--view", "c2c"
    ).stdout
    assert re.findall(r"(\d+) +(\d+)  \(hole\)", table) == [("1", "7"), ("92", "4")]
    assert "left and right are falsely shared." in table


def test_finding_names_hot_members_on_different_cache_lines(build_program, tmp_path):
    program = build_program("gcc types.c")
    samples = [
        {"ip": find_last_load(program, function)} for function in ("chase", "chase", "chase", "read_key")
    ]
    recording = write_sample_recording(tmp_path / "perf.data", program, samples * 50)
    assert run_on_recording("annotate", recording, "--type", "node").stdout.endswith(
        "The hot members are next 75%, key 25%; next and key are 120 bytes apart, on different cache lines.\n"
    )


@pytest.mark.parametrize(
    ("command", "arguments", "function", "field_pattern"),
    [
        pytest.param(f"{compiler} {source}", arguments, function, pattern, marks=[pytest.mark.full] * is_full)
        for source, compilers, arguments, function, pattern in (
            ("types.c", ("gcc", "clang"), ["1500000"], "chase", r"node\.next"),
            ("types.cpp", ("g++", "clang++"), ["map"], "look_up", r"std::_Rb_tree_node<\.\.\.>\.\{?_M_.*"),
            (
                "types.cpp",
                ("g++", "clang++"),
                ["unordered_map", "1500000"],
                "look_up",
                r"std::__detail::_Hash_node.*\._M_(nxt|storage\.(first|second))|.*\._M_buckets\[\]",
            ),
        )
        for is_full, compiler in enumerate(compilers)
    ],
)
def test_pointer_chasing_gets_its_members_without_a_pmu(
    command, arguments, function, field_pattern, build_program
):
    options = "-e", "cpu-clock", "-F", "4000", "--by", "symbol,field"
    result = run_cli("mem", *options, "--format", "json", "--", build_program(command), *arguments)
    samples = Report(json.loads(result.stdout)).samples("symbol", "field")
    counts = [(field, count) for (symbol, field), count in samples.items() if symbol.startswith(function)]
    total = sum(count for _, count in counts)
    assert total >= 50
    assert sum(count for field, count in counts if re.fullmatch(field_pattern, field)) >= 0.85 * total, counts


def test_mem_names_the_members_of_a_heap_row_by_default(build_program, tmp_path):
    saved = tmp_path / "mem.json"
    run_cli("mem", "-e", "cpu-clock", "-F", "4000", "-o", saved, "--", build_program("g++ types.cpp"), "map")
    assert json.loads(saved.read_text())["events"][0]["by"] == ["symbol", "data"]
    assert re.search(r"look_up.* \[heap\] +std::_Rb_tree_node<\.\.\.>\._M_", api.load(saved).render("table"))
