"""Reads the DWARF of several files at the same time, in two worker processes."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from bpftrace_perf.symbols.source_code.dwarf import DwarfClient

_MIN_PARALLEL_BYTES = 256 << 10  # a smaller file, even if compressed, takes less time than starting a worker


class DwarfJob(NamedTuple):
    client: DwarfClient
    address_count: int
    run: Callable[[], object]  # it makes requests only through `client`


def run_dwarf_jobs(jobs: Iterable[DwarfJob]) -> None:
    """Run all `jobs`, the largest first. A second thread also runs jobs if two large files are new."""
    queue, errors = deque(sorted(jobs, key=lambda job: -job.address_count)), list[BaseException]()

    def run_in_thread() -> None:
        try:
            _run_queued_jobs(queue, uses_replica=True)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run_in_thread, daemon=True)
    new_clients = [client for client, _, _ in queue if client.uses_replica is None and not client.is_absent]
    first_jobs = deque([queue.popleft()] if queue else [])  # for the worker that is already running
    if new_clients[1:] and len(os.sched_getaffinity(0)) > 1 and sum(map(_is_large, new_clients)) > 1:
        with suppress(RuntimeError):  # at the limit of threads, this one runs every job
            thread.start()
    try:
        _run_queued_jobs(first_jobs, uses_replica=False)
        _run_queued_jobs(queue, uses_replica=False)
    finally:
        queue.clear()
    if thread.is_alive():
        thread.join()
    if errors:
        raise errors[0]


def _run_queued_jobs(queue: deque[DwarfJob], uses_replica: bool) -> None:
    while True:
        try:
            client, _, run_job = queue.popleft()
        except IndexError:
            return
        if client.uses_replica is None:
            client.uses_replica = uses_replica
        run_job()


def _is_large(client: DwarfClient) -> bool:
    return sum(size for size, _ in client.list_sizes_and_mtimes()) >= _MIN_PARALLEL_BYTES
