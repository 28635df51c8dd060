"""Valid seed inputs. Each function also writes any files that they need to `directory`."""

import gzip
import json
import re
from functools import cache
from random import Random

from tests.events import table_samples
from tests.lab.data_sources import RAM_LOAD
from tests.records.spe_writer import BRANCH, SpeRecord, SpeWriter
from tests.records.writer import ANY_BRANCH, DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, ReadBit, SampleBit
from tests.symbols.files import get_command_output, split_debug_file
from tests.tool import REPOSITORY
from tests.workloads import Workloads

HISTORY = REPOSITORY / "tests/agent/history"
_REPORTS = REPOSITORY / "tests/formats/stored"
_PERFMON_METRIC = {
    "MetricName": "Frontend_Bound",
    "LegacyName": "metric_frontend",
    "Category": "TMA",
    "Level": 1,
    "Events": [{"Name": "STALLS.ALL:c1:user", "Alias": "a"}, {"Name": "UNC_C_X:filter1=0x4", "Alias": "b"}],
    "Constants": [{"Name": "SOCKET_COUNT", "Alias": "c"}],
    "Formula": "100 * a / (b * c)",
    "Threshold": {"Formula": "a > 15", "ThresholdMetrics": [{"Alias": "a", "Value": "metric_frontend"}]},
}


def make_writer(order):
    sample_type = (
        DEFAULT_SAMPLE_TYPE
        | SampleBit.IDENTIFIER
        | SampleBit.CALLCHAIN
        | SampleBit.BRANCH_STACK
        | SampleBit.WEIGHT_STRUCT
        | SampleBit.DATA_SRC
    )
    sample_type |= SampleBit.ADDR | SampleBit.CPU | SampleBit.PHYS_ADDR
    grouped = Event(
        sample_type | SampleBit.READ, id=12, read_format=ReadBit.GROUP | ReadBit.ID, branch_type=ANY_BRANCH
    )
    bits = ("sample_id_all", 1), ("defer_callchain", 1)
    writer = PerfDataWriter(order, Event(sample_type, branch_type=ANY_BRANCH, bits=bits), grouped)
    writer.set_kernel_build_id("12" * 20)
    writer.features[16] = writer.pack("II", 1, 4) + writer.text("cpu")
    writer.features[22] = writer.words(1, 1 << 27, 1, 0, 2, 2, 3)  # one node, with two blocks of memory
    writer.features[28] = writer.pack("I", 1) + writer.text("branches") + writer.text("32")
    return writer


def _encode_records(writer):
    fields = {"chain": [2**64 - 512, 0x1010, 0x1020], "branches": [(0x1010, 0x1020, {"cycles": 3})] * 2}
    fields |= {"data_src": RAM_LOAD, "weights": (200, 30, 4), "addr": 0x1800}
    data = writer.mmap("[kernel.kallsyms]_text", 1 << 63, 1 << 30, 1 << 63, pid=-1) + writer.comm("app")
    data += writer.mmap("/absent/app") + writer.fork(8, 7, time=5) + writer.lost(3) + writer.round()
    data += writer.sample(**fields | {"chain": [2**64 - 640, 77]}) + writer.deferred(
        77, [0x1010, 0x1020], time=101
    )
    return (
        data
        + writer.sample(**fields) * 2
        + writer.sample(writer.events[1], pid=8, counts={11: 5, 12: 9}, **fields)
    )


def make_records(directory):
    return [_encode_records(make_writer("<"))]


def make_recordings(container, directory):
    little_endian, big_endian = make_writer("<"), make_writer(">")
    compressed = little_endian.compressed(_encode_records(little_endian), 83, 200)
    return [
        container(little_endian, _encode_records(little_endian)),
        container(big_endian, _encode_records(big_endian)),
        container(little_endian, compressed),
    ]


def make_spe_traces(directory):
    random = Random(0)
    load = SpeRecord(address=0x1800, physical_address=0x9000, source=9, issue_latency=3, tid=7, time=10**9)
    branch = SpeRecord(operation=BRANCH, target=0x1020)
    return [
        b"".join(r.encode_randomly(random, shuffle) for r in [load, branch] * 4) for shuffle in (False, True)
    ]


def make_spe_recordings(directory):
    recordings = []
    for trace, version, order in zip(make_spe_traces(directory), (1, 2), "><", strict=True):
        writer = SpeWriter(version=version, order=order)
        data = (
            writer.encode_thread("app", 7)
            + writer.encode_mapping("/absent/app")
            + writer.encode_trace_start(0, 5)
        )
        data += writer.encode_switch(0, 9, (7, 7), (8, 8)) + writer.encode_aux(0, 20, 0, len(trace), 1)
        data += writer.encode_trace(trace) + writer.round() + writer.encode_trace(trace, 1)
        recordings += writer.encode_pipe(data), writer.encode_file(data)
    return recordings


@cache
def read_stored_report(view):
    return {path.stem: path for path in _REPORTS.iterdir()}[f"schema-1-{view}"].read_bytes()


def read_reports(directory):
    return [read_stored_report(view) for view in ("mem", "stages", "branches", "c2c")] + read_intervals(
        directory
    )


def read_intervals(directory):
    return [gzip.decompress(path.read_bytes()) for path in sorted(HISTORY.iterdir())[1:]]


def write_event_database(directory):
    table_samples.write_files(directory / "tables", table_samples.LINUX)
    table_samples.make_intel_pmus(directory / "pmus", cpu=4, uncore_cbox=9)


def make_event_specs(directory):
    write_event_database(directory)
    return [
        b"cycles:upp,page-faults/period=10/k,r01cd:P",
        b"cpu/event=0xcd,umask=1,ldlat=30,name='slow'/u,cpu/r3c,config1=7/",
        b"LOADS.SLOW:k,cpu/STALLS.ALL,cmask=2,freq=99/",
        b"mem:0x4040/8:rw/period=1/u",
    ]


def make_filters(directory):
    return [
        b"latency > 200 and not (level == RAM or level ~ 'L[12]*')",
        b'symbol ~ "ma?n*" || pid != 7 && !(comm = "a b" or cacheline <= 0x7f00)',
    ]


def make_formulas(directory):
    return [
        rb"d_ratio(cpu@A.B\,cmask\=1@, max(b, 1e-3)) % 7 if #smt_on & has_event(c) else -min(d, 2) / e",
        rb"(a < 1) ^ (b > .5) | source_count(u) if strcmp_cpuid_str(GenuineIntel\-6\-55) else NaN",
    ]


def make_database_entries(directory):
    write_event_database(directory)
    linux = [table_samples.LOADS, table_samples.RATIO, *table_samples.LINUX["arm/little/core.json"]]
    linux += [{"EventName": "F", "Counter": "Fixed counter 1", "Unit": "CBO", "Filter": "Filter1"}]
    return [json.dumps(linux).encode(), json.dumps({"Metrics": [_PERFMON_METRIC]}).encode()]


def make_mapfiles(directory):
    write_event_database(directory)
    return [table_samples.LINUX["mapfile.csv"].encode()]


def build_programs(directory):
    program = Workloads(directory).faults()
    split_debug_file(program, directory / "stripped", directory / "stripped.debug")
    (directory / "section").write_bytes(b"\0")
    get_command_output(
        "objcopy", "-S", f"--add-section=.gnu_debugdata={directory}/section", program, directory / "mini"
    )
    content = program.read_bytes()
    without_sections = content[:40] + bytes(8) + content[48:60] + bytes(4) + content[64:]
    return [content, (directory / "stripped").read_bytes(), without_sections]


def make_perf_maps(directory):
    return [b"1000 80 LazyCompile:*main app.js:1\n0x1040 0x100 Lcom/a/B;::run\n2000 10 py::f\n"]


def make_kallsyms(directory):
    lines = [(0, "T _text"), (0, "t alias"), (0x40, "W weak"), (0x80, "D data"), (0x100, "T _etext")]
    lines += [(0x3000, "t probe\t[module]")]
    return ["".join(f"{0xFFFFFFFF81000000 + offset:x} {rest}\n" for offset, rest in lines).encode()]


def make_configs(directory):
    [example] = re.findall(r"(?s)```toml\n(.*?)```", (REPOSITORY / "docs/agent.md").read_text())[:1]
    other_settings = (
        'pids = [1, 2]\ncpus = "0-1"\nmax_age = "7d"\nengine = "raw"\nsample_cost_ns = 100\n[[view]]\n'
    )
    return [
        example.encode(),
        f'{other_settings}events = ["page-faults:u"]\nperiod = 1\nstacks = true\n'.encode(),
    ]
