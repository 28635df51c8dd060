"""Jobs on two threads, with clients that start no worker."""

import threading
from types import SimpleNamespace

import pytest

from bpftrace_perf.symbols.source_code.parallel_requests import DwarfJob, run_dwarf_jobs


@pytest.fixture(autouse=True)
def two_cpus(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1})


def make_client(size):
    return SimpleNamespace(uses_replica=None, is_absent=False, list_sizes_and_mtimes=lambda: [(size, 0)])


def test_two_large_files_are_read_concurrently():
    clients, barrier = [make_client(1 << 30), make_client(1 << 30)], threading.Barrier(2, timeout=60)
    run_dwarf_jobs([DwarfJob(client, 1, barrier.wait) for client in clients])
    assert [client.uses_replica for client in clients] == [False, True]


def test_one_large_file_starts_no_replica():
    clients, threads = [make_client(1 << 30), make_client(100), make_client(100)], []
    run_dwarf_jobs(
        [DwarfJob(client, 1, lambda: threads.append(threading.current_thread())) for client in clients]
    )
    assert threads == [threading.current_thread()] * 3
    assert not any(client.uses_replica for client in clients)


def test_error_in_second_thread_is_raised():
    has_failed = threading.Event()

    def raise_error():
        has_failed.set()
        raise MemoryError

    with pytest.raises(MemoryError):
        run_dwarf_jobs(
            [
                DwarfJob(make_client(1 << 30), 1, raise_error),
                DwarfJob(make_client(1 << 30), 2, lambda: has_failed.wait(60)),
            ]
        )
