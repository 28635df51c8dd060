"""The generic hardware, software and cache event names, in perf's spellings."""

from bpftrace_perf.abi.perf_event import EventType

# In the order of enum perf_hw_id and enum perf_sw_ids. The first spelling is the one listed.
HARDWARE = (
    ("cycles", "cpu-cycles"),
    ("instructions",),
    ("cache-references",),
    ("cache-misses",),
    ("branches", "branch-instructions"),
    ("branch-misses",),
    ("bus-cycles",),
    ("stalled-cycles-frontend", "idle-cycles-frontend"),
    ("stalled-cycles-backend", "idle-cycles-backend"),
    ("ref-cycles",),
)
SOFTWARE = (
    ("cpu-clock",),
    ("task-clock",),
    ("page-faults", "faults"),
    ("context-switches", "cs"),
    ("cpu-migrations", "migrations"),
    ("minor-faults",),
    ("major-faults",),
    ("alignment-faults",),
    ("emulation-faults",),
    ("dummy",),
    ("bpf-output",),
    ("cgroup-switches",),
)
_CACHES = ("L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node")
_ACCESSES = (("loads", "load-misses"), ("stores", "store-misses"), ("prefetches", "prefetch-misses"))

GENERIC_EVENTS: dict[str, tuple[int, int]] = {
    **{name: (EventType.HARDWARE, config) for config, names in enumerate(HARDWARE) for name in names},
    **{name: (EventType.SOFTWARE, config) for config, names in enumerate(SOFTWARE) for name in names},
    **{
        f"{cache_name}-{name}": (EventType.HW_CACHE, cache | operation << 8 | result << 16)
        for cache, cache_name in enumerate(_CACHES)
        for operation, names in enumerate(_ACCESSES)
        for result, name in enumerate(names)
    },
}
# These events always count 0 with exclude_kernel.
KERNEL_ONLY_EVENTS = [GENERIC_EVENTS[name] for name in ("cs", "migrations", "cgroup-switches")]


def get_generic_name(event_type: int, config: int) -> str | None:
    return next((name for name, event in GENERIC_EVENTS.items() if event == (event_type, config)), None)
