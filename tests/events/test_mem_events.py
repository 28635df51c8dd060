"""Event selection for CPUs that the QEMU lab cannot emulate. The sysfs files and values are from each driver's
source.
"""

import errno
import os

import pytest

from bpftrace_perf.abi.perf_event import Flag
from bpftrace_perf.abi.weights import Processor
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events import attr_probing
from bpftrace_perf.events.plan import SamplingOptions, plan_events
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from tests.engines.file import hazard_files
from tests.records.reading import read_report
from tests.records.writer import DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, SampleBit

EXCLUDE_BITS = 0b1111 << 4 | 0b11 << 19


def make_pmu_files(name, error_number, **directories):
    files = {f"{name}/type": str(error_number)}
    for directory, content in directories.items():
        entries = content.items() if isinstance(content, dict) else [("", content)]
        files |= {f"{name}/{directory}/{file}".rstrip("/"): text for file, text in entries}
    return files


def make_power_files(name, events):
    formats = {"event": "config:0-59", "pmcxsel": "config:0-7", "sample_mode": "config:24-28"}
    aliases = {event: f"event={code:#x}" for event, code in events.items()}
    return make_pmu_files("cpu", 4, format=formats, events=aliases, caps={"pmu_name": name})


def make_intel_files(name, error_number, loads, stores=None, **extra_files):
    formats = {"event": "config:0-7", "umask": "config:8-15", "ldlat": "config1:0-15"}
    events = {"mem-loads": f"{loads},ldlat=3"} | ({"mem-stores": stores} if stores else {})
    return make_pmu_files(
        name, error_number, format=formats, events=events, caps={"max_precise": "3"}, **extra_files
    )


AMD_CORE = make_pmu_files("cpu", 4, format={"event": "config:0-7,32-35"})
P_CORES = make_intel_files("cpu_core", 4, "event=0xcd,umask=1", "event=0xcd,umask=2", cpus="0-3")
MACHINES = {
    "nehalem": make_intel_files("cpu", 4, "event=0x0b,umask=0x10"),
    "skylake": make_intel_files("cpu", 4, "event=0xcd,umask=1", "event=0xd0,umask=0x82"),
    "meteor lake": P_CORES
    | make_intel_files("cpu_atom", 10, "event=0xd0,umask=5", "event=0xd0,umask=6", cpus="4-7"),
    "arrow lake h": P_CORES
    | make_intel_files("cpu_atom", 10, "event=0xd0,umask=5", "event=0xd0,umask=6", cpus="4-7")
    | make_intel_files("cpu_lowpower", 11, "event=0xd0,umask=5", "event=0xd0,umask=6", cpus="8-9"),
    # events_hybrid_sysfs_show() returns the length of both PMUs' encodings, and writes only the first.
    "alder lake after boot": P_CORES
    | make_intel_files("cpu_atom", 10, "", "event=0xd0,umask=0x6" + "\0" * 21, cpus="4-7")
    | make_pmu_files("cpu_atom", 10, events={"mem-loads": "event=0xd0,umask=0x5,ldlat=3" + "\0" * 29})
    | make_pmu_files("cpu_atom", 10, caps={"max_precise": "0"})
    | make_pmu_files("cpu_core", 4, caps={"max_precise": "0"}),
    "e-cores offline": P_CORES | make_intel_files("cpu_atom", 10, "event=0xd0,umask=5", cpus=""),
    "zen3": AMD_CORE
    | make_pmu_files("ibs_op", 11)
    | make_pmu_files("cpu", 4, events={"branch-brs": "event=0xc4"}, caps={"branches": "16"}),
    "zen5": AMD_CORE
    | make_pmu_files(
        "ibs_op", 11, format={"swfilt": "config2:0", "ldlat": "config1:0-11", "l3missonly": "config:16"}
    ),
    "amd guest": AMD_CORE,
    "power8": make_power_files("POWER8", {"mem_access": 0x10401E0}),
    "power9": make_power_files("POWER9", {"mem-loads": 0x34340401E0, "mem-stores": 0x343C0401E0}),
    "power10": make_power_files("POWER10", {"mem-loads": 0x35340401E0, "mem-stores": 0x353C0401E0}),
    "arm": make_pmu_files("armv8_pmuv3_0", 8, cpus="0-3") | make_pmu_files("arm_spe_0", 9, cpumask="0-3"),
}


PROCESSORS = {
    "zen3": Processor(cpuid="AuthenticAMD,25,1,1"),
    "meteor lake": Processor(cpuid="GenuineIntel,6,170,4"),
    "arrow lake h": Processor(cpuid="GenuineIntel,6,197,2"),
    "power10": Processor("POWER10 (architected)", "128,512"),
}


@pytest.fixture
def plans(tmp_path, monkeypatch):
    def make_plans(machine, source, get_errno=lambda attr, pid: 0, by=(), **sampling):
        def open_event(attr, pid, cpu, group):
            if error_number := get_errno(attr, pid):
                raise OSError(error_number, os.strerror(error_number))
            return os.open(os.devnull, os.O_RDONLY)

        monkeypatch.setattr(attr_probing, "open_event", open_event)
        for name, text in MACHINES[machine].items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(
            "bpftrace_perf.kernel.machine.get_processor", lambda: PROCESSORS.get(machine, Processor())
        )
        query = build_query(next(view for view in VIEWS.values() if view.source == source), by)
        return plan_events(query, SamplingOptions(**sampling), find_pmus(str(tmp_path)))

    return make_plans


@pytest.mark.parametrize(
    ("machine", "source", "sampling", "expected"),  # type, config, config1, precise_ip, software filters
    [
        ("nehalem", "loads", {}, [(4, 0x100B, 30, 3, 0)]),
        ("skylake", "loads", {"operations": ["store"]}, [(4, 0x82D0, 0, 3, 0)]),
        ("skylake", "accesses", {"ldlat": 50}, [(4, 0x1CD, 50, 2, 0), (4, 0x82D0, 0, 2, 0)]),
        ("meteor lake", "hazards", {}, [(10, 0x5D0, 30, 3, 0), (4, 0x1CD, 30, 3, 0)]),
        ("meteor lake", "loads", {}, [(10, 0x5D0, 30, 3, 0), (4, 0x1CD, 30, 3, 0)]),
        ("meteor lake", "cycles", {}, [(0, 10 << 32, 0, 3, 0), (0, 4 << 32, 0, 3, 0)]),
        ("meteor lake", "cycles", {"events": ["r1c4"]}, [(10, 0x1C4, 0, 0, 0), (4, 0x1C4, 0, 0, 0)]),
        ("meteor lake", "cycles", {"events": ["cpu_atom/instructions/"]}, [(0, 10 << 32 | 1, 0, 0, 0)]),
        ("arrow lake h", "hazards", {}, [(10, 0x5D0, 30, 3, 0), (4, 0x1CD, 30, 3, 0), (11, 0x5D0, 30, 3, 0)]),
        (
            "alder lake after boot",
            "accesses",
            {},
            [(10, 0x5D0, 30, 2, 0), (10, 0x6D0, 0, 2, 0), (4, 0x1CD, 30, 2, 0), (4, 0x2CD, 0, 2, 0)],
        ),
        ("skylake", "cycles", {"events": ["cycles:P,r1c4:P"]}, [(0, 0, 0, 2, 0), (4, 0x1C4, 0, 2, 0)]),
        ("skylake", "cycles", {"events": ["cycles:ppp,r1c4:P"]}, [(0, 0, 0, 3, 0), (4, 0x1C4, 0, 2, 0)]),
        ("zen3", "cycles", {}, [(0, 0, 0, 2, 0)]),
        ("zen3", "cycles", {"events": ["cycles:upp"]}, [(0, 0, 0, 2, 1)]),
        ("zen3", "cycles", {"events": ["cycles:HP"]}, [(0, 0, 0, 0, 0)]),
        ("zen3", "cycles", {"events": ["instructions:P"]}, [(0, 1, 0, 0, 0)]),
        ("zen3", "cycles", {"events": ["cycles:P,ibs_op//"]}, [(0, 0, 0, 0, 0), (11, 0, 0, 0, 0)]),
        ("zen3", "cycles", {"shared_pmus": frozenset({"ibs_op"})}, [(0, 0, 0, 0, 0)]),
        ("zen3", "loads", {"events": ["rc1:p"]}, [(4, 0xC1, 0, 1, 1)]),
        ("zen3", "hazards", {"events": ["cycles:P"]}, [(0, 0, 0, 2, 0)]),
        ("zen5", "branches", {"events": ["cycles:P"]}, [(0, 0, 0, 0, 0)]),
        ("e-cores offline", "loads", {}, [(4, 0x1CD, 30, 3, 0)]),
        ("e-cores offline", "cycles", {}, [(0, 4 << 32, 0, 3, 0)]),
        ("zen3", "accesses", {}, [(1, 0, 0, 0, 1)]),  # cpu-clock, as IBS reports no HITM
        ("zen3", "accesses", {"events": ["ibs_op//"]}, [(11, 0, 0, 0, 1)]),
        ("zen3", "hazards", {}, [(11, 0, 0, 0, 0)]),
        ("zen5", "loads", {"ldlat": 256}, [(11, 0, 256, 0, 1)]),
        ("power8", "loads", {}, [(4, 0x10401E0, 0, 0, 1)]),
        ("power9", "loads", {}, [(4, 0x34340401E0, 0, 0, 0)]),
        ("power10", "accesses", {}, [(4, 0x35340401E0, 0, 0, 0), (4, 0x353C0401E0, 0, 0, 0)]),
        ("power10", "hazards", {}, [(4, 0x401E0, 0, 0, 0)]),
    ],
)
def test_default_attrs_for_each_machine(plans, machine, source, sampling, expected):
    actual = [(plan.attr, len(plan.predicates)) for plan in plans(machine, source, **sampling)]

    assert [
        (a.type, a.config, a.config1, a.precise_ip, predicate_count) for a, predicate_count in actual
    ] == expected


@pytest.mark.parametrize(
    ("machine", "names", "bits"),
    [
        ("skylake", "any_call,any_ret,in_tx,u", 0x10 | 0x20 | 0x100 | 1),
        ("skylake", "k", 8 | 2),
        ("zen5", "ind_jmp,save_type", 1 << 12 | 1 << 16),
        ("power9", "any_call", 0x10),
        ("power10", "cond", 1 << 10),
        ("power10", "any,cond,u", 8 | 1),
        ("arm", "call,priv", 1 << 13 | 1 << 18),
    ],
)
def test_branch_filters_have_the_bits_of_perf_event_h(plans, machine, names, bits):
    [plan] = plans(machine, "branches", branch_filter=[names])

    assert plan.attr.branch_sample_type == bits


@pytest.mark.parametrize(
    ("machine", "source", "sampling", "message"),
    [
        ("arm", "hazards", {}, "Arm SPE does not record them"),
        ("arm", "loads", {"ldlat": 4096}, "from 1 to 4095"),
        ("amd guest", "loads", {"ldlat": 200}, "no ibs_op"),
        ("nehalem", "accesses", {}, "no mem-stores"),
        ("skylake", "loads", {"operations": ["fetch"]}, "load, store or load,store"),
        ("skylake", "loads", {"operations": ["store"], "ldlat": 9}, "threshold for loads"),
        ("skylake", "loads", {"operations": ["store"], "events": ["mem-loads"]}, "both choose"),
        ("power10", "loads", {"ldlat": 30}, "--where 'latency > 30'"),
        ("zen5", "loads", {"ldlat": 30}, "from 128 to 2048"),
        ("zen3", "loads", {"events": ["ibs_op//H"]}, "not G, H or I"),
        ("zen5", "branches", {"events": ["cycles:pp"]}, "IBS has none"),
        ("zen3", "branches", {"frequency": 99}, "fixed period above 16"),
        ("zen3", "branches", {"period": 16}, "fixed period above 16"),
        ("zen3", "branches", {"events": ["cycles"]}, "needs -e branch-brs"),
        ("zen3", "branches", {"branch_filter": ["cond"]}, "AMD BRS takes only"),
        ("zen5", "branches", {"branch_filter": ["no_tx"]}, "AMD LbrExtV2 takes only"),
        ("power9", "branches", {"branch_filter": ["cond"]}, "POWER BHRB takes only"),
        ("power10", "branches", {"branch_filter": ["cond,ind_call"]}, "one kind of branch at a time"),
        ("power10", "branches", {"branch_filter": ["any,save_type"]}, "POWER BHRB takes only"),
        ("arm", "branches", {"branch_filter": ["in_tx"]}, "Arm BRBE takes only"),
        ("skylake", "branches", {"branch_filter": ["any_cal"]}, "nearest is 'any_call'"),
    ],
)
def test_unsupported_request_reports_the_cause(plans, machine, source, sampling, message):
    with pytest.raises(ProfilerError, match=message):
        plans(machine, source, **sampling)


def test_power_gets_one_branch_filter_bit_when_types_are_requested(plans):
    [plan] = plans("power10", "branches", by=["branch_type"])

    assert plan.attr.branch_sample_type == 8  # PERF_SAMPLE_BRANCH_ANY


def get_unprivileged_errno(attr, pid):
    return 0 if attr.flags & Flag.EXCLUDE_KERNEL and pid == 0 else errno.EACCES


def test_ibs_with_swfilt_works_without_privilege(plans):
    [plan] = plans("zen5", "loads", get_unprivileged_errno)

    assert (plan.attr.config2, plan.attr.flags & EXCLUDE_BITS) == (1, Flag.EXCLUDE_KERNEL)


def test_ibs_without_swfilt_requires_privilege(plans):
    with pytest.raises(ProfilerError, match="cannot leave out kernel code"):
        plans("zen3", "loads", get_unprivileged_errno)


def test_cycles_on_amd_falls_back_to_the_core_pmu_without_privilege(plans):
    [plan] = plans("zen3", "cycles", get_unprivileged_errno)

    assert (plan.name, plan.pmu.name, plan.attr.precise_ip) == ("cycles:P", "cpu", 0)


def test_forwarded_event_is_opened_per_cpu_where_ibs_has_no_task_context(plans):
    def get_errno(attr, pid):
        return errno.EINVAL if attr.precise_ip and (pid != -1 or attr.flags & EXCLUDE_BITS) else 0

    [plan] = plans("zen3", "cycles", get_errno, period=1000)

    assert (plan.attr.precise_ip, plan.needs_task_filter, plan.attr.fixed_period) == (2, True, 992)


def test_ibs_period_is_raised_to_the_minimum_of_newer_drivers(plans):
    [plan] = plans("zen5", "loads", lambda attr, pid: errno.EINVAL * (attr.sample_period < 0x90), period=100)

    assert plan.attr.fixed_period == 0x90
    assert "the period is 144" in str(plan.warnings[-1])


@pytest.mark.parametrize("key", ["page_size", "node"])
def test_keys_derived_from_the_data_address_request_it(plans, key):
    [plan] = plans("zen3", "loads", by=[key])

    assert plan.attr.sample_type & SampleBit.ADDR


def test_memory_sampling_fails_without_pebs(plans):
    with pytest.raises(ProfilerError, match="no PEBS"):
        plans("skylake", "loads", lambda attr, pid: errno.EOPNOTSUPP * bool(attr.precise_ip))


def test_ibs_latency_threshold_warns_that_it_skews_periods(plans):
    [plan] = plans("zen5", "loads", ldlat=256)

    assert "does not miss L3" in str(plan.warnings[-1])


def test_core_type_without_the_event_is_skipped_with_a_warning(plans):
    [plan] = plans(
        "meteor lake",
        "cycles",
        lambda attr, pid: errno.ENOENT * (attr.config >> 32 == 10),
        events=["bus-cycles"],
    )

    assert (plan.name, plan.cpus) == ("cpu_core/bus-cycles/", (0, 1, 2, 3))
    assert "cpu_atom/bus-cycles/" in str(plan.warnings[0])


def test_mem_view_filters_recorded_ibs_samples_to_loads_and_stores(tmp_path):
    writer = PerfDataWriter(
        "<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.DATA_SRC | SampleBit.WEIGHT, "ibs_op//", type=11)
    )
    writer.features[16] = writer.pack("II", 1, 11) + writer.text("ibs_op")  # HEADER_PMU_MAPPINGS
    not_memory, load, store = 1, 2, 4
    path = tmp_path / "perf.data"
    path.write_bytes(
        writer.file(b"".join(writer.sample(data_src=op) for op in (load, load, store, not_memory)))
    )
    event = read_report(path, "op", view="mem").event

    assert {row["keys"]["op"]: row["samples"] for row in event["rows"]} == {"load": 2, "store": 1}
    assert event["totals"]["filtered"] == 1
    assert read_report(path, "op").event["totals"]["samples"] == 4


@pytest.mark.parametrize("machine", ["zen3", "skylake"])
def test_precise_event_requests_the_driver_callchain(plans, machine):
    """perf_ibs_handle_irq: the sampled rip "will not be consistent with rsp and rbp"."""
    [with_stacks], [without_stacks] = (
        plans(machine, "loads", by=["stack"]),
        plans(machine, "loads", by=["symbol"]),
    )

    assert with_stacks.attr.sample_type & SampleBit.CALLCHAIN
    assert not without_stacks.attr.sample_type & SampleBit.CALLCHAIN


@pytest.mark.parametrize(
    ("event", "threshold"),
    [("cpu/mem-loads,ldlat=50/", 50), ("cpu/event=0xb7,umask=1,config1=0x10001/", None)],
)
def test_offcore_response_is_not_read_as_ldlat(plans, event, threshold):
    assert [plan.ldlat for plan in plans("skylake", "cycles", events=[event])] == [threshold]


def test_ibs_l3missonly_warns_about_periods(plans):
    [filtering], [unfiltered] = (
        plans("zen5", "loads", events=[e]) for e in ("ibs_op/l3missonly/", "ibs_op//")
    )

    assert "periods" in str(filtering.warnings[-1])
    assert "periods" not in "".join(map(str, unfiltered.warnings))


def test_recorded_precise_event_on_amd_is_read_as_ibs(tmp_path):
    """amd_pmu_hw_config forwards it, and perf_ibs_parse_ld_st_data never writes the third weight."""
    bits = (("sample_id_all", 1), ("precise_ip", 2))
    cycles = Event(DEFAULT_SAMPLE_TYPE | SampleBit.DATA_SRC | SampleBit.WEIGHT_STRUCT, "cycles:pp", bits=bits)
    writer = hazard_files.make_machine_writer(cycles, "x86_64", "AMD EPYC", "AuthenticAMD,25,17,1")
    path = tmp_path / "perf.data"
    path.write_bytes(
        writer.file(writer.sample(data_src=2, weights=(90, 120, 0xBAD)) + writer.sample(data_src=1))
    )
    event = read_report(path, "op", view="stages").event

    assert list(event["headings"].values()) == ["miss latency", "tag-to-retire"]
    assert (event["totals"]["samples"], event["totals"]["filtered"]) == (1, 1)


@pytest.mark.parametrize("op", [2, 4])
def test_recorded_e_core_store_event_overrides_the_data_src_op(tmp_path, op):
    """__grt_latency_data used to take the op from a table in which every entry is a load."""
    bits = (("sample_id_all", 1), ("precise_ip", 2))
    writer = PerfDataWriter(
        "<",
        Event(
            DEFAULT_SAMPLE_TYPE | SampleBit.DATA_SRC, "cpu_atom/mem-stores/", type=10, config=0x6D0, bits=bits
        ),
    )
    path = tmp_path / "perf.data"
    path.write_bytes(writer.file(writer.sample(data_src=op | (2 | 8) << 5)))

    assert read_report(path, "op,level", view="mem").samples("op", "level") == {("store", "L1"): 1}
