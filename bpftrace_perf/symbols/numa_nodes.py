"""Maps physical addresses to NUMA nodes."""

import os
import re
from typing import NamedTuple

from bpftrace_perf.kernel.machine import read_text

_NODE_DIRECTORY = "/sys/devices/system/node"


class MemoryMap(NamedTuple):
    block_size: int = 0
    blocks: dict[int, list[int]] | None = None  # memory block numbers by node

    def find_nodes(self, addresses: list[int]) -> list[int | None]:
        """Return the node of each address. A faulting page has address 0, which resolves only on a one-node
        machine.
        """
        nodes = self.blocks or {}
        if len(nodes) == 1 or not self.block_size:
            return [next(iter(nodes)) if len(nodes) == 1 else None] * len(addresses)
        by_block = {block: node for node, blocks in nodes.items() for block in blocks}
        return [by_block.get(address // self.block_size) if address else None for address in addresses]


def _list_numeric_suffixes(directory: str, prefix: str) -> list[int]:
    return [int(name[len(prefix) :]) for name in os.listdir(directory) if re.fullmatch(prefix + r"\d+", name)]


def read_memory_map() -> MemoryMap:
    if not os.path.isdir(_NODE_DIRECTORY):  # a kernel built without NUMA
        return MemoryMap(0, {0: []})
    block_size = int(read_text("/sys/devices/system/memory/block_size_bytes") or "0", 16)
    return MemoryMap(
        block_size,
        {
            node: _list_numeric_suffixes(f"{_NODE_DIRECTORY}/node{node}", "memory")
            for node in _list_numeric_suffixes(_NODE_DIRECTORY, "node")
        },
    )
