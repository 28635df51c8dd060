"""Arm SPE on the raw engine, with the scripted PMU of spe_module/ and the kernel's own AUX buffer code."""

import gzip
import json
import shlex
import signal
import struct
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from tests.lab.cache import build_cached, hash_files, run_command
from tests.lab.guest import Guest
from tests.lab.kernels import build_module, fetch_kernel
from tests.lab.machine import LAB
from tests.lab.views import get_only_event, index_rows_by_key, sum_by_key
from tests.records.spe_writer import (
    AMPERE_ONE,
    BRANCH,
    LOAD,
    NEOVERSE_N1,
    OTHER,
    STORE,
    SpeEvent,
    SpeRecord,
)
from tests.tool import wait_until

HAS_CONTEXT, IS_KERNEL, IS_PARTIAL, HAS_COLLISION = 1, 2, 4, 8  # scripted_record.flags
L1_SOURCE, PEER_SOURCE, RAM_SOURCE = 0x0, 0x9, 0xE  # Neoverse
DEFAULT_PERIOD = 131_072
MIDR_PARAMETER = "/sys/module/lab_spe/parameters/midr"


@dataclass
class SpeGuest:
    guest: Guest
    workload: Path
    addresses: dict

    def make_load(self, symbol="lookup", **members):
        return SpeRecord(self.addresses[symbol], LOAD, **{"source": L1_SOURCE} | members)

    def make_command(self, records, repeat_count=1, pause_us=0, start_file=None, cpu=0):
        """A record is a SpeRecord, or a pair of one and its flags."""
        script = self.guest.create_directory() / "script"
        script.write_bytes(b"".join(encode_scripted(*r if isinstance(r, tuple) else (r,)) for r in records))
        arguments = ["taskset", "-c", cpu, self.workload, script, repeat_count, pause_us, start_file]
        return [str(argument) for argument in arguments if argument is not None]

    def run_view(self, call, *commands):
        script = " & ".join(map(shlex.join, commands)) + "; wait"
        result = self.guest.tool(*shlex.split(call), "--format", "json", "--", "sh", "-c", script, check=True)
        return json.loads(result.stdout)


def encode_scripted(record, flags=0):
    packets = b"".join(record.encode_packets()[:-1])
    type_filter_bit = {0: 0, 1: 4 if record.operation[1] & 1 else 2, 2: 1}[record.operation[0]]
    return struct.pack("BBHI88s", type_filter_bit, flags, record.latency, len(packets), packets)


@pytest.fixture(scope="module")
def spe(guest):
    source = LAB / "spe_workload.c"
    build_directory = build_cached(
        f"spe-workload-{hash_files([source])}",
        lambda directory: run_command("gcc", "-g", "-no-pie", source, "-o", directory / "spe_workload"),
    )
    workload = build_directory / "spe_workload"
    symbols = map(str.split, run_command("nm", "--defined-only", workload).splitlines())
    module = build_module(fetch_kernel(guest.series), LAB / "spe_module")
    with guest.without_pmu():
        guest.run(["insmod", module], check=True)
        yield SpeGuest(guest, workload, {name: int(address, 16) for address, _, name in symbols})
        guest.run("until rmmod lab_spe; do sleep 0.2; done", timeout=20)
    assert "WARNING" not in guest.read_console()


def test_mem_selects_spe_and_reports_levels_and_latencies(spe):
    records = [
        *[spe.make_load(latency=4)] * 30,
        *[spe.make_load("insert", latency=300, source=RAM_SOURCE)] * 10,
        SpeRecord(spe.addresses["insert"], STORE),
        SpeRecord(spe.addresses["insert"], OTHER),
    ]
    report = spe.run_view("mem", spe.make_command(records))

    event = get_only_event(report)
    assert (event["engine"], event["sampling"]["period"]) == ("raw", DEFAULT_PERIOD)
    assert event["sampling"]["count"] is None
    rows = {
        key: (row["samples"], row["period"], row["latency"]["mean"])
        for key, row in index_rows_by_key(event).items()
    }
    assert rows == {
        ("lookup", "L1"): (30, 30 * DEFAULT_PERIOD, 4),
        ("insert", "RAM"): (10, 10 * DEFAULT_PERIOD, 300),
    }
    assert [note for note in report["notes"] if "AUX buffer, which BPF" not in note] == []


def test_stages_applies_ldlat_period_and_the_cores_encoding(spe):
    slow = spe.make_load(latency=90, issue_latency=7, translation_latency=2, source=0x8)
    spe.guest.write(MIDR_PARAMETER, str(AMPERE_ONE))
    try:
        call = "stages --by symbol,level --ldlat 50 -c 5000"
        event = get_only_event(
            spe.run_view(call, spe.make_command([slow, spe.make_load("insert", latency=49)]))
        )
    finally:
        spe.guest.write(MIDR_PARAMETER, str(NEOVERSE_N1))

    [row] = event["rows"]
    assert (row["keys"], row["period"]) == ({"symbol": "lookup", "level": "L1"}, 4864)
    assert [row[weight]["mean"] for weight in ("latency", "weight2", "weight3")] == [90, 7, 2]


def test_branches_falls_back_to_spe(spe):
    taken = SpeRecord(spe.addresses["lookup"], BRANCH, target=spe.addresses["insert"])
    records = [taken] * 3 + [replace(taken, events=SpeEvent.MISPREDICTED), spe.make_load()]
    [row] = get_only_event(spe.run_view("branches --by from_symbol,to_symbol", spe.make_command(records)))[
        "rows"
    ]

    assert (row["keys"], row["count"]) == ({"from_symbol": "lookup", "to_symbol": "insert"}, 4)
    assert row["mispredicted"] == 1


def test_c2c_symbolizes_variable_with_peer_hits(spe):
    address = spe.addresses["counters"]
    store = SpeRecord(spe.addresses["insert"], STORE, address=address + 8)
    records = [spe.make_load(address=address, source=PEER_SOURCE), store] * 20
    [row] = get_only_event(spe.run_view("c2c", spe.make_command(records)))["rows"]

    assert (int(row["keys"]["cacheline"], 16), row["samples"]) == (address, 40)
    assert "counters" in json.dumps(row)


@pytest.mark.parametrize("target", ["", "-a"])
@pytest.mark.parametrize("flags", [0, HAS_CONTEXT], ids=["switch-records", "context-packets"])
def test_interleaved_processes_on_one_cpu_are_attributed_separately(spe, target, flags):
    commands = [
        spe.make_command([(spe.make_load(symbol), flags)] * count, repeat_count=40, pause_us=2000, cpu=cpu)
        for symbol, count, cpu in (("lookup", 3, 1), ("insert", 5, 1), ("main", 2, 0))
    ]
    event = get_only_event(spe.run_view(f"profile -e arm_spe// --by pid,comm,cpu,symbol {target}", *commands))

    assert len(sum_by_key(event, "pid")) == len(event["rows"]) == 3
    assert sum_by_key(event, "comm", "cpu", "symbol") == {
        ("spe_workload", 1, "lookup"): 120,
        ("spe_workload", 1, "insert"): 200,
        ("spe_workload", 0, "main"): 80,
    }


def test_trace_larger_than_aux_buffer_wraps_without_loss(spe):
    """The 4 MiB buffer receives 6.5 MB, in records whose size does not divide it."""
    record = spe.make_load(address=0x1000, physical_address=0x2000, issue_latency=1, translation_latency=1)
    event = get_only_event(
        spe.run_view("mem --by symbol", spe.make_command([record] * 5000, 24, pause_us=50_000))
    )

    assert sum_by_key(event) == {"lookup": 120_000}
    assert (event["totals"]["lost"], event["trust"]["aux_truncations"]) == (0, 0)


def test_sampling_resumes_after_a_partial_record(spe):
    """The kernel disables the event in each round, so the later rounds show that it was enabled again."""
    records = [spe.make_load()] * 4 + [
        (spe.make_load(), HAS_COLLISION),
        (spe.make_load("insert"), IS_PARTIAL),
    ]
    report = spe.run_view("mem --by symbol", spe.make_command(records, 3, pause_us=1_200_000))

    event = get_only_event(report)
    assert (sum_by_key(event), event["lost"]) == ({"lookup": 15}, {"corrupt_trace": 3})
    assert (event["trust"]["aux_truncations"], event["trust"]["aux_collisions"]) == (3, 3)


def test_full_aux_buffer_is_reported_and_sampling_resumes(spe):
    overflow = spe.make_command([spe.make_load(address=1, physical_address=1)] * 10_000, repeat_count=12)
    later = spe.make_command([spe.make_load("insert")] * 7)
    script = f"kill -STOP $PPID; {shlex.join(overflow)}; kill -CONT $PPID; sleep 2; {shlex.join(later)}"
    result = spe.guest.tool("mem", "--by", "symbol", "--format", "json", "--", "sh", "-c", script, check=True)

    event = get_only_event(json.loads(result.stdout))
    samples = sum_by_key(event)
    assert samples["insert"] == 7 and 80_000 < samples["lookup"] < 120_000
    assert event["trust"]["aux_truncations"] >= 1 and "AUX buffer filled" in result.stderr


@pytest.mark.parametrize(
    "target",
    ["-p {pid}", *(pytest.param(target, marks=pytest.mark.full) for target in ("-C 1", "--cgroup spe"))],
)
def test_intervals_include_data_below_the_watermark_of_a_running_task(spe, target):
    start_file = spe.guest.create_directory() / "start"
    command = spe.make_command([spe.make_load()] * 9, start_file=start_file, cpu=1)
    script = (
        f"mkdir -p /sys/fs/cgroup/spe; echo $$ >/sys/fs/cgroup/spe/cgroup.procs; exec {shlex.join(command)}"
    )
    with spe.guest.start(script) as workload:
        wait_until(lambda: "spe_workload" in spe.guest.read(f"/proc/{workload.pid}/comm"))
        call = f"top --view mem --by pid,symbol --format json --interval 1 {target.format(pid=workload.pid)}"
        with spe.guest.start_tool(*call.split()) as tool:
            tool.wait_for_output("totals")
            start_file.touch()
            tool.wait_for_output("lookup")
            tool.send_signal(signal.SIGINT)
            events = [get_only_event(json.loads(line)) for line in tool.wait().stdout.splitlines()]

    assert {key for event in events for key in sum_by_key(event)} == {(workload.pid, "lookup")}
    assert sum(event["totals"]["samples"] for event in events) == 9


@pytest.mark.full
def test_unprivileged_user_samples_user_code(spe):
    kernel_load = SpeRecord(0xFFFF800008000000, LOAD), IS_KERNEL
    command = spe.make_command([spe.make_load()] * 6 + [kernel_load])
    paranoid_path = "/proc/sys/kernel/perf_event_paranoid"
    paranoid = spe.guest.read(paranoid_path)
    spe.guest.write(paranoid_path, "2")
    try:
        result = spe.guest.run(
            [
                *("setpriv", "--bounding-set=-all", "--inh-caps=-all", "prlimit", "--memlock=0"),
                *(sys.executable, "-m", "bpftrace_perf", "mem", "--by", "symbol", "--format", "json", "--"),
                *command,
            ],
            check=True,
        )
    finally:
        spe.guest.write(paranoid_path, paranoid)

    assert sum_by_key(get_only_event(json.loads(result.stdout))) == {"lookup": 6}
    assert "user code only" in result.stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("mem --engine bpf", "BPF programs cannot read"),
        ("mem --by cgroup", "no cgroups"),
        ("branches --blocks", "no consecutive branches"),
        ("branches -e arm_spe// -j any_call", "--where"),
        ("mem -e arm_spe_0/load_filter=1/,arm_spe_0/store_filter=1/", "one event at a time"),
    ],
)
def test_unsupported_requests_are_refused(spe, call, message):
    result = spe.guest.tool(*call.split(), "--", "true")

    assert result.returncode == 1 and message in result.stderr, result.stderr


def test_agent_replaces_spe_event_on_reload(spe):
    directory = spe.guest.create_directory()
    with spe.guest.start_tool(
        "agent", "--view", "mem", "--by", "symbol", "--budget", "off", "--interval", "2", "--dir", directory
    ) as agent:
        agent.wait_for_output("sampling mem")
        spe.guest.run(spe.make_command([spe.make_load()] * 4), check=True)
        agent.send_signal(signal.SIGHUP)
        agent.wait_for_output("reloaded")
        report_count = len(list(directory.glob("*.gz")))
        wait_until(lambda: len(list(directory.glob("*.gz"))) > report_count)  # written after the replacement
        spe.guest.run(spe.make_command([spe.make_load()] * 5), check=True)
        agent.send_signal(signal.SIGTERM)
        assert "cannot reopen" not in agent.wait().stderr

    reports = [json.loads(gzip.decompress(path.read_bytes())) for path in directory.glob("*.gz")]
    assert sum(get_only_event(report)["totals"]["samples"] for report in reports) == 9


@pytest.mark.full
def test_doctor_reports_spe_and_raw_engine(spe):
    findings = json.loads(spe.guest.tool("doctor", "--format", "json", timeout=300).stdout)["findings"]

    latency, branch_source, hazard = (
        next(finding for finding in findings if (finding["view"], finding["field"]) == key)
        for key in (("mem", "latency"), ("branches", "from"), ("hazards", "itype"))
    )
    assert latency["engine"] == branch_source["engine"] == "raw"
    assert latency["event"].startswith("arm_spe_0/") and branch_source["event"].startswith("arm_spe_0/")
    assert hazard["answer"] == "no"
