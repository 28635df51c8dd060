"""Causes a known number of page faults in known Python functions. It runs on CPython 3.11 and later.

Arguments: the address of the arena, then names of scenarios.
"""

import ctypes
import mmap
import os
import sys
import threading

PAGE_COUNT = 4000
MAP_FIXED, MADV_NOHUGEPAGE = 0x10, 15
ARENA = int(sys.argv[1])

libc = ctypes.CDLL(None)
arena_arguments = ctypes.c_void_p(ARENA), ctypes.c_size_t(PAGE_COUNT * mmap.PAGESIZE)
flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
libc.mmap(*arena_arguments, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_size_t(0))
libc.madvise(*arena_arguments, MADV_NOHUGEPAGE)
arena = memoryview((ctypes.c_char * (PAGE_COUNT * mmap.PAGESIZE)).from_address(ARENA)).cast("B")
free_offsets = list(range(0, len(arena), mmap.PAGESIZE))


def touch(count):
    for _ in range(count):
        arena[free_offsets.pop()] = 1  # line: touch


def lines():
    for _ in range(30):
        arena[free_offsets.pop()] = 1  # line: first
        for _ in range(2):
            arena[free_offsets.pop()] = 1  # line: second


class Record:
    def __init__(self):
        touch(1)


def methods():
    for _ in range(100):  # enough for the call to be specialized
        Record()


def produce():
    for _ in range(20):
        yield touch(1)


def generators():
    for _ in produce():
        pass
    list(produce())


async def handle():
    import asyncio

    await asyncio.sleep(0)
    touch(21)


def coroutines():
    import asyncio

    asyncio.run(handle())


def without_gil():
    for _ in range(22):
        libc.memset(ctypes.c_void_p(ARENA + free_offsets.pop()), 1, ctypes.c_size_t(1))


def threads():
    barrier = threading.Barrier(3)

    def first():
        barrier.wait()
        touch(23)
        lines()
        barrier.wait()

    def second():
        barrier.wait()
        without_gil()
        barrier.wait()

    for target in first, second:
        threading.Thread(target=target).start()
    barrier.wait()
    barrier.wait()


def compare(left, right):
    touch(24)
    return 0


def callbacks():
    comparator = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(compare)
    libc.qsort((ctypes.c_int * 2)(), ctypes.c_size_t(2), ctypes.c_size_t(4), comparator)


def größe():
    计算()


def 计算():
    𠀀()


def 𠀀():
    touch(25)


def recurse(depth):
    return recurse(depth - 1) if depth else touch(5)


def recursion():
    sys.setrecursionlimit(5000)
    recurse(900)
    recurse(3000)


def template():
    touch(1)


def run_renamed(name):
    """The copy of the code is freed on return, so the next copy reuses its address and that of its name."""
    type(template)(template.__code__.replace(co_qualname=name), globals())()


def reuse():
    for index in range(50):
        run_renamed(f"generated_{index}")


def fork():
    if not os.fork():
        run_renamed("in_" + "child".lower())
        os._exit(0)
    os.wait()
    run_renamed("in_" + "parent".lower())


def wait():
    print("ready", flush=True)
    sys.stdin.readline()


def sleep():
    threading.Event().wait(1)


for scenario in sys.argv[2:]:
    globals()[scenario]()
