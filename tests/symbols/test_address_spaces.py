import random

import pytest

from bpftrace_perf.records.sideband import KERNEL_PID
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from tests.columns import make_uint64_array

KERNEL_START = 0xFFFFFFFF81000000
PIDS = range(1, 5)


def locate_linearly(mappings, address):
    for start, end, offset, dso in reversed(mappings):
        if start <= address < end:
            return dso, address - start + offset
    return None


@pytest.mark.parametrize("evicts", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_locate_matches_per_process_snapshots(seed, evicts):
    rng, spaces = random.Random(seed), AddressSpaceHistory()
    kernel = KERNEL_START, KERNEL_START + 100, 0, Dso("kernel")
    spaces.add_mapping(0, KERNEL_PID, *kernel)
    history, oldest = [dict.fromkeys(PIDS, ())], 0
    for time in range(1, 600):
        pid, parent = rng.sample(PIDS, 2)
        snapshot = dict(history[-1])
        match rng.choices(["map", "exec", "fork"], [20 if seed % 2 else 400, 1, 1])[0]:
            case "map":
                start = rng.randrange(8) * 8
                mapping = start, start + rng.choice([8, 24]), rng.randrange(999), Dso(f"/{time}")
                spaces.add_mapping(time, pid, *mapping)
                snapshot[pid] += (mapping,)
            case "exec":
                spaces.start_address_space(time, pid, {pid})
                snapshot[pid] = ()
            case "fork":
                spaces.start_address_space(time, pid, {pid}, copy_of=parent)
                snapshot[pid] = snapshot[parent]
        history.append(snapshot)
        if time % 25:
            continue
        if evicts:
            oldest = time - 20
            spaces.evict_before(oldest)
        addresses = [*range(90), KERNEL_START - 1, KERNEL_START + 1]
        queries = [
            (rng.choice([*PIDS, 99]), rng.randint(oldest, time), rng.choice(addresses)) for _ in range(100)
        ]
        dso_indices, offsets, _ = spaces.locate(*map(make_uint64_array, zip(*queries, strict=True)))
        actual = zip(dso_indices.tolist(), offsets.tolist(), strict=True)
        assert [(spaces.dsos[n], offset) if n >= 0 else None for n, offset in actual] == [
            locate_linearly([kernel, *history[query_time].get(query_pid, ())], address)
            for query_pid, query_time, address in queries
        ]


def test_process_is_evicted_only_after_its_last_thread_and_sample():
    spaces = AddressSpaceHistory()
    spaces.start_address_space(1, 7, {7})
    program = Dso("/bin/program")
    spaces.add_mapping(1, 7, 0x1000, 0x2000, 0, program)
    spaces.add_thread(7, 8)
    spaces.end_thread(2, 7, 7)
    spaces.evict_before(10)
    assert spaces.has_mapped(7, 0x1000, 0x2000, 0, program)
    spaces.end_thread(20, 7, 8)
    spaces.evict_before(15)
    assert spaces.has_mapped(7, 0x1000, 0x2000, 0, program)
    spaces.evict_before(25)
    assert not spaces.has_mapped(7, 0x1000, 0x2000, 0, program)
