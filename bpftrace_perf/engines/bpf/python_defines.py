"""The constants that bpf/python.h and the headers that it includes share with user space."""

from bpftrace_perf.abi import python_frames
from bpftrace_perf.binary.cpython import Layout
from bpftrace_perf.kernel import bpf
from bpftrace_perf.query.query import Query

MAP_INDEX = 16  # of the first Python map; the maps of the calling program precede it
FILTER_BITS = 256
EMITTED_SLOTS = 1 << 16
THREAD_SLOTS = 1 << 12
RING_BYTES = 8 << 20


def get_line_table_bytes(query: Query) -> int:
    """Return the limit on the copy of a line table, which is 1 if `query` needs no lines."""
    return python_frames.LINE_TABLE_BYTES if query.resolves_locations or "line" in query.key_names else 1


def get_walk_bytes(query: Query) -> int:
    """Return an upper bound on the size of struct python_walk."""
    return (
        get_line_table_bytes(query) // 8 * 8 + 3 * python_frames.STRING_BYTES + 8 * python_frames.MAX_FRAMES
    )


def make_python_defines(query: Query) -> dict[str, int | str]:
    masks = "FRAME", "ENTRY", "INDEX_MASK", "CODE_MASK", "STACK", "TRUNCATED"
    sizes = "CODE_SHIFT", "MAX_FRAMES", "MAX_THREADS", "STRING_BYTES", "COPY_BYTES"
    return {
        "READS_PYTHON": 1,
        "CALLBACK_PLACEHOLDER": bpf.CALLBACK_PLACEHOLDER,
        **{f"PYTHON_{name}": f"{getattr(python_frames, name):#x}ULL" for name in masks},
        **{f"PYTHON_{name}": getattr(python_frames, name) for name in sizes},
        "PYTHON_LAYOUT(X)": " ".join(f"X({name})" for name in Layout._fields),
        "PYTHON_MAP_INDEX": MAP_INDEX,
        "PYTHON_FILTER_BITS": FILTER_BITS,
        "PYTHON_EMITTED_SLOTS": EMITTED_SLOTS,
        "PYTHON_THREAD_SLOTS": THREAD_SLOTS,
        "PYTHON_RING_BYTES": RING_BYTES,
        "PYTHON_WALK_BYTES": get_walk_bytes(query),
        "PYTHON_LINE_TABLE_BYTES": get_line_table_bytes(query),
        "PYTHON_READS_LINES": get_line_table_bytes(query) > 1,
        "PYTHON_READS_CALLER_LINES": query.resolves_locations,
    }
