"""Dropping unsampled processes must never change a symbol or comm. The oracle is a model of the processes."""

import random
import struct

import numpy as np
import pytest

from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.engines.sideband_queue import RecordBatch, SidebandQueue
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.records.sideband import RecordType
from bpftrace_perf.symbols.dso import Dso

GRACE_PERIOD = 40
MISC_COMM_EXEC = 1 << 13


def make_record(record_type, time, body, misc=0, dso=None):
    content = struct.pack("=IHH", record_type, misc, len(body) + 16) + body + struct.pack("=Q", time)
    return RecordBatch(content, [len(content)], [dso])


def make_task_record(record_type, time, pid, tid, parent):
    return make_record(record_type, time, struct.pack("=IIIIQ", pid, parent, tid, parent, time))


def make_comm_record(time, pid, name, misc):
    return make_record(RecordType.COMM, time, struct.pack("=II16s", pid, pid, name.encode()), misc)


def make_mmap_record(time, pid, page, dso):
    body = struct.pack("=IIQQQ32x8s", pid, pid, page << 12, 4096, 0, b"/x")
    return make_record(RecordType.MMAP2, time, body, dso=dso)


def make_fork_and_exit(time, pid, parent):
    return [
        make_task_record(RecordType.FORK, time, pid, pid, parent),
        make_task_record(RecordType.EXIT, time + 1, pid, pid, parent),
    ]


def get_pids(records):
    return {entry[0].pid for entry in records}


def test_only_sampled_processes_their_ancestors_and_live_processes_are_parsed():
    queue = SidebandQueue()
    queue.add(
        [
            *make_fork_and_exit(10, 2, 1),
            make_task_record(RecordType.FORK, 20, 3, 3, 1),
            *make_fork_and_exit(21, 4, 3),
        ]
    )
    queue.add(
        [make_task_record(RecordType.EXIT, 23, 3, 3, 1), make_task_record(RecordType.FORK, 30, 5, 5, 1)]
    )
    queue.add([*make_fork_and_exit(90, 6, 1), *make_fork_and_exit(92, 7, 1)])
    assert get_pids(queue.release(100, lambda: {4}, 60)) == {3, 4, 5}
    assert get_pids(queue.release(110, lambda: {6, 2}, 70)) == {6}
    assert get_pids(queue.release(200, set, 160)) == set()
    assert get_pids(queue.release(210, lambda: {7}, 170)) == set()


def test_exited_parent_is_retained_as_long_as_its_child():
    queue = SidebandQueue()
    queue.add(
        [make_task_record(RecordType.FORK, 10, 2, 2, 1), make_task_record(RecordType.FORK, 11, 3, 3, 2)]
    )
    queue.add(
        [make_task_record(RecordType.EXIT, 12, 2, 2, 1), make_task_record(RecordType.EXIT, 90, 3, 3, 1)]
    )
    assert get_pids(queue.release(100, set, 60)) == set()
    assert get_pids(queue.release(110, lambda: {3}, 70)) == {2, 3}


def test_process_whose_pid_is_reused_is_released_in_order():
    queue = SidebandQueue()
    queue.add([*make_fork_and_exit(90, 2, 1), make_task_record(RecordType.FORK, 95, 1, 2, 1)])
    assert get_pids(queue.release(100, set, 60)) == {1, 2}


def test_exit_of_a_process_read_from_proc_is_not_dropped():
    queue = SidebandQueue()
    queue.set_proc_snapshot_time(11)
    queue.add(make_fork_and_exit(10, 2, 1))
    assert get_pids(queue.release(100, set, 60)) == {2}


def test_gap_releases_earlier_records_and_retains_those_after_the_watermark():
    queue = SidebandQueue()
    queue.add(make_fork_and_exit(10, 2, 1))
    assert get_pids(queue.release(20, set, 0)) == set()
    queue.add(
        [
            *make_fork_and_exit(21, 3, 1),
            *make_fork_and_exit(31, 4, 1),
            make_task_record(RecordType.FORK, 41, 5, 5, 1),
        ]
    )
    assert get_pids(queue.release_all(30, 40)) == {2, 3}
    assert get_pids(queue.release(50, set, 0)) == {5}


def generate_history(rng, length):
    """For each timestamp, yield it, its records, a possible sample, and the live pids."""
    live_processes, threads, exited = {1: (":1", {})}, {}, {}
    for time in range(1, length):
        exited = {pid: end for pid, end in exited.items() if time - end[0] < GRACE_PERIOD // 2}
        pid = rng.choice(list(live_processes))
        (name, pages), batches = live_processes[pid], []
        free_id = rng.choice(
            [n for n in range(2, 60) if n not in (*live_processes, *threads, *exited)] or [0]
        )
        thread_ids = [tid for tid, owner in threads.items() if owner == pid]
        step = rng.choice(["fork"] * 4 + ["exit"] * 7 + ["map", "map", "exec", "name", "thread"])
        if step == "fork" and free_id:
            live_processes[free_id] = live_processes[pid]
            batches = [make_task_record(RecordType.FORK, time, free_id, free_id, pid)]
        elif step == "thread" and free_id:
            threads[free_id] = pid
            batches = [make_task_record(RecordType.FORK, time, pid, free_id, pid)]
        elif step == "exit" and thread_ids:
            del threads[thread_ids[0]]
            batches = [make_task_record(RecordType.EXIT, time, pid, thread_ids[0], 1)]
        elif step == "exit" and pid != 1:
            exited[pid] = time, live_processes.pop(pid)
            batches = [make_task_record(RecordType.EXIT, time, pid, pid, 1)]
        elif step == "map":
            page, dso = rng.randrange(1, 4), Dso(f"/{time}")
            live_processes[pid] = name, pages | {page: dso}
            batches = [make_mmap_record(time, pid, page, dso)]
        elif step == "name" or (step == "exec" and not thread_ids):
            live_processes[pid] = f"n{time}", pages if step == "name" else {}
            batches = [make_comm_record(time, pid, f"n{time}", MISC_COMM_EXEC * (step == "exec"))]
        states = live_processes | {pid: state for pid, (_, state) in exited.items()}
        yield time, batches, rng.choice(list(states.items())), set(live_processes)


@pytest.mark.parametrize("seed", range(12))
def test_every_sample_resolves_to_its_process_state(seed):
    rng = random.Random(seed)
    queue, resolver = SidebandQueue(), KeyResolver(build_query(VIEWS["profile"]), dict, dict)
    queue.add([make_comm_record(0, 1, ":1", 0)])
    batches, samples, written_count, parsed_count = [], [], 0, 0
    for time, new_batches, (pid, state), live_processes in generate_history(rng, 3000):
        batches += new_batches
        written_count += len(new_batches)
        if rng.random() < 0.08:
            samples.append((time, pid, *state))
        if rng.random() > (0.01, 0.04, 0.15)[seed % 3]:
            continue
        rng.shuffle(batches)  # records from different CPUs arrive in any order
        queue.add(batches)
        records = list(queue.release(time, {sample[1] for sample in samples}.copy, time - GRACE_PERIOD))
        parsed_count += len(records)
        resolver.apply_records(records)
        assert set(resolver.spaces.get_live_pids()) == live_processes
        for sample_time, pid, name, pages in samples:
            columns = [pid] * 3, [sample_time] * 3, [page << 12 for page in (1, 2, 3)]
            dso_indices = resolver.spaces.locate(*np.array(columns, np.uint64)).dso_indices.tolist()
            assert {page: resolver.spaces.dsos[n] for page, n in enumerate(dso_indices, 1) if n >= 0} == pages
            assert resolver._comms.get_comm(pid, sample_time) == name
        resolver.evict_before(time - GRACE_PERIOD)
        batches, samples = [], []
    assert 0 < parsed_count < written_count
