"""Tests of the scripted PMU: perf records exactly the scripted samples."""

import random
import re
from dataclasses import replace

import pytest

from tests.lab import perf_oracle
from tests.lab.script import (
    BRANCH_FLAGS,
    CYCLES,
    MAX_BRANCHES,
    MEM_LOADS,
    MEM_STORES,
    Branch,
    Member,
    Sample,
    SymbolAddress,
    pack_weights,
)

ALL_FIELDS_OPTIONS = "--period --data --weight --branch-any"
KERNEL_IP = 0xFFFFFFFF81000010
PMU = "/sys/bus/event_source/devices/cpu"


def generate_branch(rng):
    flags = {name: rng.getrandbits(width) for name, (_, width) in BRANCH_FLAGS.items()}
    return Branch(rng.getrandbits(47), rng.getrandbits(47), **flags)


def generate_sample(rng):
    return Sample(
        ip=rng.choice([0x400000, KERNEL_IP]) + rng.getrandbits(20),
        addr=rng.getrandbits(47),
        period=rng.randint(1, 10**6),
        weight=pack_weights(rng.getrandbits(32), rng.getrandbits(16), rng.getrandbits(16)),
        data_src=rng.getrandbits(46),
        branches=tuple(generate_branch(rng) for _ in range(rng.randint(0, MAX_BRANCHES))),
    )


def record_samples(guest, options, samples):
    return perf_oracle.record(guest, options, guest.emit_command(samples))


@pytest.mark.parametrize("rate", ["-c 1000", "-F 100"])
def test_perf_records_scripted_samples_unchanged(guest, rate):
    rng = random.Random(1)
    samples = [generate_sample(rng) for _ in range(500)]
    recording = record_samples(
        guest, f"-e cpu/event=0xcd,umask=1,ldlat=30/P {rate} {ALL_FIELDS_OPTIONS}", samples
    )

    assert perf_oracle.read_samples(recording) == samples
    assert guest.last_attr().items() >= {"config": MEM_LOADS, "config1": 30, "precise_ip": 2}.items()


def test_perf_decodes_scripted_bit_fields(guest):
    branch = Branch(0x10, 0x20, mispredicted=1, in_tx=1, cycles=77, type=4)
    sample = Sample(weight=pack_weights(11, 22), data_src=0x142, branches=(branch,))
    recording = record_samples(guest, f"-e cpu/mem-loads/pp {ALL_FIELDS_OPTIONS}", [sample])

    assert perf_oracle.run_script(recording, "-F", "brstack").split() == ["0x10/0x20/M/X/-/77/CALL"]
    assert perf_oracle.run_script(recording, "-F", "weight,ins_lat").split() == ["11", "22"]
    assert "OP LOAD|LVL L1 hit" in perf_oracle.read_data_src_texts(recording)[0x142]


def test_branch_stack_has_hw_idx(guest):
    sample = Sample(ip=0x1000, period=5, branches=(Branch(1, 2), Branch(3, 4)), hw_idx=17)
    recording = record_samples(guest, "-e cycles --call-graph lbr", [sample])

    assert perf_oracle.read_samples(recording) == [sample]


@pytest.mark.parametrize("event", ["cycles", "cycles:pp"])
def test_addresses_and_callers_are_symbolized(guest, event):
    sample = Sample(ip=SymbolAddress("lookup", 0xF0), callers=("serve", "scan"))
    recording = record_samples(guest, f"-e {event} -g", [sample])

    frames = perf_oracle.run_script(recording, "-F", "ip,sym,symoff")
    assert re.findall(r"(\w+)\+0x", frames)[:4] == ["lookup", "scan", "serve", "main"]
    assert "lookup+0xf0" in frames


def test_sample_is_delivered_only_to_matching_events(guest):
    samples = [
        Sample(ip=0x1, config=MEM_LOADS),
        Sample(ip=0x2, config=MEM_STORES),
        Sample(ip=0x3, config=CYCLES),
        Sample(ip=KERNEL_IP),
    ]
    recording = record_samples(guest, "-e cpu/mem-loads,period=7/u -e cycles/period=9/ --period", samples)

    assert perf_oracle.read_samples(recording) == [
        Sample(ip=0x1, period=7),
        Sample(ip=0x3, period=9),
        Sample(ip=KERNEL_IP, period=9),
    ]


def test_unfilled_members_get_the_kernels_defaults(guest):
    unfilled = Member.ADDR | Member.WEIGHT | Member.DATA_SRC | Member.BRANCH_STACK
    sample = Sample(ip=1, addr=2, period=3, weight=4, data_src=5, branches=(Branch(6, 7),), unfilled=unfilled)
    [recorded] = perf_oracle.read_samples(record_samples(guest, f"-e cycles {ALL_FIELDS_OPTIONS}", [sample]))

    assert recorded.data_src in (0x05080021, 0x1E05080021)
    assert replace(recorded, data_src=0) == Sample(ip=1, period=3)


def test_task_cpu_and_cgroup_events_count_the_periods(guest):
    emit_command = " ".join(guest.emit_command([Sample(period=100), Sample(period=11)]))
    in_cgroup = f"sh -c '{emit_command}; echo $$ >/sys/fs/cgroup/counted/cgroup.procs; {emit_command}'"
    guest.run("mkdir /sys/fs/cgroup/counted", check=True)

    def count_instructions(target):
        result = guest.run(f"perf stat -x, -e instructions {target} -- {in_cgroup}", check=True)
        return int(result.stderr.split(",")[0])

    assert [count_instructions(""), count_instructions("-a"), count_instructions("-a -G counted")] == [
        222,
        222,
        111,
    ]


def test_throttled_sample_is_logged_and_delivered(guest):
    recording = record_samples(guest, "-e cycles -c 1000", [Sample(ip=1, throttle=True), Sample(ip=2)])

    dump = perf_oracle.run_script(recording, "-D")
    assert dump.count("PERF_RECORD_THROTTLE") == dump.count("PERF_RECORD_UNTHROTTLE") == 1
    assert [sample.ip for sample in perf_oracle.read_samples(recording)] == [1, 2]


@pytest.mark.parametrize(
    ("name", "count"), [("mem-weight-struct.data", 14), ("lbr-4.14.data", 13), ("lbr-amd-zen4-spec.data", 8)]
)
def test_real_recording_can_be_replayed(guest, name, count):
    samples = perf_oracle.read_samples(perf_oracle.require_real_recording(name))

    assert len(samples) == count
    assert (
        perf_oracle.read_samples(record_samples(guest, f"-e cycles {ALL_FIELDS_OPTIONS}", samples)) == samples
    )


def test_pmu_can_be_renamed_and_unloaded(guest):
    with guest.override_pmu_name("skylake"):
        assert guest.read(f"{PMU}/caps/pmu_name") == "skylake\n"
    assert guest.read(f"{PMU}/caps/pmu_name") == "granite_rapids\n"

    with guest.without_pmu():
        assert guest.run(["test", "-e", PMU]).returncode == 1
    sample = Sample(ip=1, period=2)
    assert perf_oracle.read_samples(record_samples(guest, "-e cycles", [sample])) == [sample]


def test_truncated_sample_is_rejected(guest):
    assert "Invalid argument" in guest.run("head -c 24 /dev/zero >/dev/lab_pmu").stderr
