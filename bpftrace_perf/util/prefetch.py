"""Runs an iterator in a thread, one item ahead of its consumer."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue


@contextmanager
def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Iterator[Item]]:
    """Yield an iterator with the items and exceptions of `items`, which saves wall time if that releases the GIL.

    On exit, it waits for the item in progress.
    """
    requests = SimpleQueue[bool]()  # False stops the thread
    results = SimpleQueue[tuple[Item] | BaseException]()

    def produce_items() -> None:
        try:
            while requests.get():
                results.put((next(items),))
        except BaseException as error:  # including StopIteration
            results.put(error)

    def consume_items() -> Iterator[Item]:
        while isinstance(result := results.get(), tuple):
            requests.put(True)
            yield result[0]
        if not isinstance(result, StopIteration):
            raise result

    thread = threading.Thread(target=produce_items, daemon=True)
    if len(os.sched_getaffinity(0)) > 1:
        with suppress(RuntimeError):  # at the limit of threads
            thread.start()
    if not thread.is_alive():
        yield items
        return
    try:
        requests.put(True)
        yield consume_items()
    finally:
        requests.put(False)
        thread.join()
