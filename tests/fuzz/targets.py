"""A fuzz target for each parser: seed inputs, a mutator and invariants. Used by scripts/fuzz and the tests."""

import faulthandler
import gzip
import io
import json
import lzma
import math
import os
import subprocess
import sys
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np

from bpftrace_perf import api
from bpftrace_perf.abi.computed_addresses import REGISTER_FIELDS
from bpftrace_perf.abi.spe_data_source import Core
from bpftrace_perf.agent.config import read_settings
from bpftrace_perf.aggregation.access_evaluation import ComputedAccesses, analyze_site
from bpftrace_perf.binary.demangling import demangle
from bpftrace_perf.binary.elf import InvalidElfError, read_elf
from bpftrace_perf.binary.kallsyms import (
    find_invalid_line,
    find_symbol_address,
    parse_kallsyms,
    strip_trailing_spaces,
)
from bpftrace_perf.binary.perf_map import PerfMap
from bpftrace_perf.binary.x86 import DecodedFunction
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.pmu_events.database import load_event_database
from bpftrace_perf.events.pmu_events.vendor_names import VendorEventResolver
from bpftrace_perf.events.syntax import parse_event, split_events
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.kernel.root_directories import open_regular
from bpftrace_perf.query import filters
from bpftrace_perf.query.views import FORMATS
from bpftrace_perf.query.where import parse_where
from bpftrace_perf.records.spe.fields import extract_samples
from bpftrace_perf.records.spe.packets import MAX_RECORD_BYTES, parse_records
from bpftrace_perf.session.choices import DIFF_FORMATS
from bpftrace_perf.stat.expression import parse_expression
from bpftrace_perf.symbols.files.debug_files import DebugSearchPaths, attach_debug_files
from bpftrace_perf.unwind.tables import build_unwind_table, look_up_rules
from tests.fuzz import data_types, mutation, python_targets, seeds, symbol_files, unwind_sources
from tests.records.reading import FILE
from tests.records.spe_writer import NEOVERSE_N1, SpeRecord
from tests.records.writer import PerfDataWriter
from tests.symbols.files import BASE, write_recording
from tests.tool import TIMEOUT_S

_VIEW_OPTIONS = [
    ("profile", {}),
    ("profile", {"stacks": True}),
    ("profile", {"by": "pid,tid,cpu,ip,code"}),
    ("mem", {}),
    ("mem", {"by": "data,node,level"}),
    ("stages", {}),
    ("branches", {}),
    ("branches", {"targets": True}),
    ("c2c", {}),
]
_PROBE_ADDRESSES = np.array([*range(0, 0x5000, 13), 1 << 32, 1 << 63, 2**64 - 1], np.uint64)


class Target(NamedTuple):
    seeds: Callable  # takes a directory
    mutate: Callable  # takes the content and a Random
    check: Callable  # takes the content, that directory and a Random
    trials: int  # the number of inputs in test_targets.py

    def run(self, content, directory):
        """Return whether `content` was accepted. It also seeds the choice of options, so a crash is reproducible."""
        with warnings.catch_warnings(), suppress(ProfilerError, InvalidElfError):
            warnings.simplefilter("error", RuntimeWarning)  # numpy's overflow and invalid-value warnings
            self.check(content, directory, Random(zlib.crc32(content)))
            return True
        return False


def _write_file(content, path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def _render_report(create_report, *arguments, **options):
    """Return the rendered result of an API function. The command line cannot be imported on Python 3.14."""
    faulthandler.dump_traceback_later(TIMEOUT_S, exit=True, file=sys.__stderr__)  # exits on a hang
    try:
        rendered = create_report(*arguments, **options).render()
    except ProfilerError as error:
        assert "out of memory" not in str(error)
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()
    if options["format"] == "json":
        json.loads(rendered, parse_constant=_reject_json_constant)
    return rendered


def _parse_report(rendered):
    return FILE.parse_report(subprocess.CompletedProcess((), 0, rendered, ""))


def _reject_json_constant(constant):
    raise AssertionError(f"{constant} is not JSON")


def _check_recording(content, directory, rng):
    output_format = rng.choice([*FORMATS, "json", "json", "table"])
    path = _write_file(content, directory / "perf.data")
    view, options = rng.choice(_VIEW_OPTIONS)
    rendered = _render_report(api.read, view, path, symfs=directory, format=output_format, **options)
    if output_format == "json":
        _parse_report(rendered)
        try:
            api.load(_write_file(rendered.encode(), directory / "report.json")).render()
        except ProfilerError as error:
            raise AssertionError(f"the saved report cannot be loaded: {error}") from error


def _check_compressed(content, directory, rng):
    writer = seeds.make_writer("<")
    _check_recording(writer.file(writer.compressed(content, rng.choice([81, 83]), 200)), directory, rng)


def _check_spe_trace(content, directory, random):
    """For any `content`, the records before and after it are decoded."""
    record = SpeRecord(pc=0x1234, time=10**9).encode()
    records, _ = parse_records([record + content + bytes(MAX_RECORD_BYTES) + record, content])
    field_names = ("mode", "addr", "phys_addr", "weight", "data_src", "branch_from")
    ips = extract_samples(records, [Core(NEOVERSE_N1), Core()], field_names).words["ip"]
    assert ips[0] == ips[records.counts_per_segment[0] - 1] == 0x1234
    assert records.corrupt_byte_count <= 2 * len(content) + MAX_RECORD_BYTES


def _check_report(content, directory, rng):
    path = _write_file(content, directory / "report.json")
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        (directory / "clean.json").write_bytes(seeds.read_stored_report(json.loads(content)["view"]))
    paths = [directory / "clean.json", path] if (directory / "clean.json").exists() else [path, path]
    rng.shuffle(paths)
    if rng.random() < 0.3:
        _render_report(api.diff, *paths, format=rng.choice(DIFF_FORMATS))
        return
    options = rng.choice([{}, {}, {}, {"by": "symbol"}, {"where": "symbol ~ l*"}])
    more_paths = paths[:1] if rng.random() < 0.2 else []
    _render_report(api.load, *more_paths, path, format=rng.choice(FORMATS), **options)


def _check_history(content, directory, rng):
    """A corrupt interval does not prevent reading the others."""
    first, second, *_ = sorted(seeds.HISTORY.iterdir())
    _write_file(first.read_bytes(), directory / "history" / first.name)
    compressed = gzip.compress(content, mtime=0)
    compressed = compressed if rng.random() < 0.8 else mutation.mutate_bytes(compressed, rng)
    _write_file(compressed, directory / "history" / second.name)
    try:
        _render_report(
            api.load, until="2100-01-01", directories=directory / "history", format=rng.choice(FORMATS)
        )
    except ProfilerError as error:
        assert "cannot merge" in str(error), error


def _check_events(content, directory, rng):
    pmus, vendor = find_pmus(str(directory / "pmus")), VendorEventResolver(str(directory / "tables"), "late")
    for text in split_events(os.fsdecode(content.replace(b"\0", b""))):
        assert all(0 <= member < 1 << 64 for member in parse_event(text, pmus, vendor).attr)


def _check_filter(content, directory, rng):
    pre_aggregation, deferred_predicates, post_aggregation = filters.split_filter(
        tree := parse_where(os.fsdecode(content))
    )
    for term in filter(None, [pre_aggregation, *deferred_predicates]):
        assert (code := filters.to_c_expression(term)).isascii() and not set(code) & set('"#;\\\n')
    values = np.arange(3, dtype=np.uint64)
    matches = filters.evaluate_keys(
        tree, lambda key: values, lambda predicate: np.full(3, predicate.accepts("main"))
    )
    assert matches.shape == (3,) and (pre_aggregation or post_aggregation)


def _check_formula(content, directory, rng):
    formula, literals = parse_expression(os.fsdecode(content)), {"smt_on": 1, "cpuid": "GenuineIntel-6-55-4"}
    values = [0, 1, -3, 1e308, math.nan]
    # A name missing from get_referenced_names() would not be counted, and raises KeyError here.
    counts = {
        name: rng.choice(values) for name in sorted(formula.get_referenced_names(literals, str.islower))
    }
    assert isinstance(formula.evaluate(counts.__getitem__, literals, str.islower, len), float)


def _check_event_database(name, content, directory, rng):
    _write_file(content, directory / "tables" / name)
    database = load_event_database(str(directory / "tables"), "GenuineIntel-6-55-7")
    assert all(math.isfinite(metric.scale) for metric in database.metrics.values())
    for metric in database.metrics.values():
        parse_expression(metric.expression)
    for event in database.events.values():
        _check_events(event.name.encode(errors="replace"), directory, rng)


def _parse_elf(content):
    return read_elf(io.BytesIO(content))._replace(reopen=partial(io.BytesIO, content))


def _mutate_elf(content, rng, section_names=()):
    try:
        sections = read_elf(io.BytesIO(content), with_symbols=False).sections
    except InvalidElfError:
        sections = {}
    ranges = [
        (0, 64),
        (64, 56 * 13),
        (max(len(content) - 64 * 30, 0), 64 * 30),
    ]  # ELF, program and section headers
    ranges += [
        (offset, min(size, len(content)))
        for name, (offset, size, _) in sections.items()
        if size and offset < len(content) and (not section_names or name in section_names)
    ]
    return mutation.mutate_bytes(content, rng, ranges)


def _check_symbol_table(symbols, addresses):
    assert (symbols.starts[1:] >= symbols.starts[:-1]).all()
    assert all(isinstance(demangle(symbols.get_name(n)), str) for n in range(len(symbols.starts)))
    indices = symbols.find(addresses)
    assert (symbols.starts[indices[indices >= 0]] <= addresses[indices >= 0]).all()


def _check_elf(content, directory, rng):
    if rng.random() < 0.2:  # embed the corrupt ELF file as MiniDebugInfo
        compressed, outer = lzma.compress(content, preset=0), (directory / "mini").read_bytes()
        elf = _parse_elf(outer + compressed)
        section = elf.sections[".gnu_debugdata"]._replace(offset=len(outer), size=len(compressed))
        elf = elf._replace(sections={**elf.sections, ".gnu_debugdata": section})
    else:
        elf = _parse_elf(content)
    elf = attach_debug_files(elf, DebugSearchPaths(open_regular, [f"{directory}/stripped"]))
    elf.contains_offsets(_PROBE_ADDRESSES)
    for symbols in (elf.symbols, elf.variables()):
        _check_symbol_table(symbols, elf.offsets_to_addresses(_PROBE_ADDRESSES))


def _check_mapped_elf(content, directory, rng):
    """A corrupt ELF file may lose symbols, but no samples."""
    program, ips = _write_file(content, directory / "program"), range(BASE, BASE + 0x2000, 61)
    recording = write_recording(directory / "perf.data", program, ips)
    try:
        rendered = _render_report(
            api.read, "profile", recording, by="symbol,code,instruction", symfs="/", format="json"
        )
    except ProfilerError as error:
        raise AssertionError(f"the recording cannot be read: {error}") from error
    assert _parse_report(rendered).totals["samples"] == len(ips)


def _check_machine_code(content, directory, rng):
    """Any bytes can be decoded, and any offset sampled, as the code of one function."""
    function = DecodedFunction(content, 0x1000, rng.choice([32, 64]))
    registers = {name: np.array([rng.getrandbits(64)], np.uint64) for name in REGISTER_FIELDS.values()}
    for address in rng.choices([0, 0x1001, *function.addresses], k=100):
        site = analyze_site(function, address, rng.getrandbits(12))
        accesses = ComputedAccesses(registers | {"ip": np.array([address], np.uint64)}, [site], np.arange(1))
        assert accesses.columns["addr"][0] in (0, accesses.columns["object_addr"][0])
        assert accesses.is_determined[0] or not any(column[0] for column in accesses.columns.values())


def _extract_machine_code(directory):
    programs = seeds.build_programs(directory)
    texts = (_parse_elf(program).sections.get(".text") for program in programs)
    return [
        program[text.offset :][: text.size] for program, text in zip(programs, texts, strict=True) if text
    ]


def _check_unwind_table(content, directory, rng):
    assert len(look_up_rules(build_unwind_table(_parse_elf(content)), _PROBE_ADDRESSES)) == len(
        _PROBE_ADDRESSES
    )


def _check_perf_map(content, directory, rng):
    """Reading the map incrementally gives the same result as reading it once."""
    split_offset = rng.randint(0, len(content))
    with open(path := _write_file(content[:split_offset], directory / "perf.map"), "rb") as file:
        incremental_map, complete_map = PerfMap(file), PerfMap(file)
        incremental_map.read_new_lines()
        path.write_bytes(content)
        incremental_map.read_new_lines()
        complete_map.read_new_lines()
        assert incremental_map.find(_PROBE_ADDRESSES) == complete_map.find(_PROBE_ADDRESSES)


def _check_kallsyms(content, directory, rng):
    find_symbol_address(content, "_text")
    find_invalid_line(strip_trailing_spaces(content))
    _check_symbol_table(parse_kallsyms(content), _PROBE_ADDRESSES + np.uint64(0xFFFFFFFF81000000))


def _check_config(content, directory, rng):
    options = {"command": (), "all_cpus": False, "views": (), "duration": None}
    assert read_settings(str(_write_file(content, directory / "agent.toml")), options).views


TARGETS = {
    "file": Target(
        partial(seeds.make_recordings, PerfDataWriter.file), mutation.mutate_bytes, _check_recording, 50
    ),
    "pipe": Target(
        partial(seeds.make_recordings, PerfDataWriter.pipe), mutation.mutate_bytes, _check_recording, 50
    ),
    "compressed": Target(seeds.make_records, mutation.mutate_bytes, _check_compressed, 30),
    "spe": Target(seeds.make_spe_traces, mutation.mutate_bytes, _check_spe_trace, 200),
    "spe-recording": Target(seeds.make_spe_recordings, mutation.mutate_bytes, _check_recording, 50),
    "report": Target(seeds.read_reports, mutation.mutate_json, _check_report, 120),
    "history": Target(seeds.read_intervals, mutation.mutate_json, _check_history, 25),
    "events": Target(seeds.make_event_specs, mutation.mutate_tokens, _check_events, 150),
    "where": Target(seeds.make_filters, mutation.mutate_tokens, _check_filter, 500),
    "formula": Target(seeds.make_formulas, mutation.mutate_tokens, _check_formula, 500),
    "table": Target(
        seeds.make_database_entries,
        mutation.mutate_json,
        partial(_check_event_database, "late/cache.json"),
        150,
    ),
    "mapfile": Target(
        seeds.make_mapfiles, mutation.mutate_tokens, partial(_check_event_database, "mapfile.csv"), 100
    ),
    "elf": Target(seeds.build_programs, _mutate_elf, _check_elf, 80),
    "mapped": Target(seeds.build_programs, _mutate_elf, _check_mapped_elf, 20),
    "unwind": Target(
        seeds.build_programs,
        partial(_mutate_elf, section_names=(".eh_frame", ".plt")),
        _check_unwind_table,
        80,
    ),
    "x86": Target(_extract_machine_code, mutation.mutate_bytes, _check_machine_code, 60),
    "perf-map": Target(seeds.make_perf_maps, mutation.mutate_tokens, _check_perf_map, 80),
    "jitdump": Target(symbol_files.make_jit_dumps, mutation.mutate_bytes, symbol_files.check_jit_dump, 100),
    "zip": Target(symbol_files.make_archives, symbol_files.mutate_archive, symbol_files.check_archive, 40),
    "types": Target(
        data_types.build_programs,
        partial(_mutate_elf, section_names=data_types.SECTIONS),
        data_types.check_accesses,
        15,
    ),
    "static-tls": Target(
        data_types.build_programs,
        partial(_mutate_elf, section_names=(".dynamic", ".dynstr")),
        data_types.check_static_tls,
        100,
    ),
    "dwarf": Target(symbol_files.build_dwarf_files, _mutate_elf, symbol_files.check_dwarf, 30),
    "mangled": Target(
        symbol_files.make_mangled_names, mutation.mutate_bytes, symbol_files.check_mangled_name, 100
    ),
    "cpython": Target(
        python_targets.make_interpreters, mutation.mutate_bytes, python_targets.check_interpreter, 300
    ),
    "python-code": Target(
        python_targets.make_code_records, mutation.mutate_bytes, python_targets.check_code_record, 300
    ),
    "pclntab": Target(
        unwind_sources.build_go_programs, unwind_sources.mutate_tables, unwind_sources.check_pclntab, 15
    ),
    "debug-frame": Target(
        unwind_sources.build_debug_frame_programs,
        unwind_sources.mutate_tables,
        unwind_sources.check_debug_frame,
        30,
    ),
    "cfa-expression": Target(
        unwind_sources.make_cfa_expressions, mutation.mutate_bytes, unwind_sources.check_cfa_expression, 500
    ),
    "stack-heights": Target(
        _extract_machine_code, mutation.mutate_bytes, unwind_sources.check_stack_heights, 50
    ),
    "kallsyms": Target(seeds.make_kallsyms, mutation.mutate_tokens, _check_kallsyms, 300),
    "settings": Target(seeds.make_configs, mutation.mutate_tokens, _check_config, 200),
}
