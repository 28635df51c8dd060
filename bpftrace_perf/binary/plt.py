"""Synthesizes symbols for PLT stubs, such as `memcpy@plt`.

Linkers differ in the order and size of stubs, so each stub is decoded to the GOT slot that it jumps through,
and named after that slot's relocation.
"""

import struct

import numpy as np

from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.binary.symbol_table import SymbolTable
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import argsort_integers, get_membership_mask

SECTIONS = (".plt", ".plt.sec", ".plt.got", ".iplt")
MAX_SECTION_BYTES = 2 << 20
RELOCATION = np.dtype([("slot", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<u8")])  # Elf64_Rela
SUFFIX = "@plt"
_MAX_NAME_LENGTH = 1024

_ENDBR64, _MOV_R11D, _BND, _JMP_INDIRECT, _PUSH, _JMP, _NOP2 = (
    0xFA1E0FF3,
    0xBB41,
    0xF2,
    0x25FF,
    0x68,
    0xE9,
    0x9066,
)
_BTI_C, _ADRP_X16, _LDR_X17_FROM_X16, _SAVE_X16_X30 = 0xD503245F, 0x90000010, 0xF9400211, 0xA9BF7BF0


def _decode_x86_stubs(code: bytes, address: int, lazy_slots: Column) -> UInt64Array:
    """A stub has an optional endbr64. Then it jumps through the GOT slot, after an optional mov to r11d by mold,
    or it pushes its relocation index and jumps.
    """
    padded = code + bytes(32)
    u8, u16, u32 = (np.ndarray(len(code) + 24, f"<u{size}", padded, strides=1) for size in (1, 2, 4))
    starts = np.arange(0, len(code), 8)
    bodies: Indices = starts + 4 * (u32[starts] == _ENDBR64)
    jumps: Indices = bodies + 6 * (u16[bodies] == _MOV_R11D)
    jumps += u8[jumps] == _BND
    is_jump: BoolMask = (u16[jumps] == _JMP_INDIRECT) & (jumps + 6 <= len(code))
    slots: UInt64Array = (jumps + 6 + u32[jumps + 2].view("<i4")).view(np.uint64) + np.uint64(address)
    is_lazy: BoolMask = (u8[bodies] == _PUSH) & (u8[bodies + 5 + (u8[bodies + 5] == _BND)] == _JMP)
    is_lazy &= u32[bodies + 1] < len(lazy_slots)
    slots[is_lazy] = lazy_slots[u32[bodies[is_lazy] + 1]]
    is_short: BoolMask = is_jump & ((u16[starts + 6] == _NOP2) | (u8[starts] == _BND))
    is_stub = is_jump | is_lazy
    is_stub[1:] &= ~(is_stub & ~is_short)[:-1]  # the second half of a stub
    addresses: UInt64Array = starts.view(np.uint64) + np.uint64(address)
    return np.stack([addresses, np.where(is_short, np.uint64(8), np.uint64(16)), slots])[:, is_stub]


def _decode_arm64_stubs(code: bytes, address: int, _: Column) -> UInt64Array:
    stubs = []
    instructions = struct.unpack_from(f"<{len(code) // 4}I", code)
    for n, (previous, adrp, load) in enumerate(
        zip((0, *instructions), instructions, instructions[1:], strict=False)
    ):
        if adrp & 0x9F00001F == _ADRP_X16 and load & 0xFFC003FF == _LDR_X17_FROM_X16:
            pages = (adrp >> 5 & 0x7FFFF) << 2 | adrp >> 29 & 3
            page = (address + 4 * n & ~0xFFF) + (pages - (pages >> 20 << 21) << 12)
            start = address + 4 * (n - (previous == _BTI_C))
            if previous != _SAVE_X16_X30:  # the header, which calls the dynamic linker
                stubs.append((start, 24, page + 8 * (load >> 10 & 0xFFF) & ALL_BITS))
    return np.array(stubs, np.uint64).reshape(-1, 3).T


# By ELF machine: the stub decoder and the value of R_*_IRELATIVE. A decoder returns three columns: each stub's
# start, an upper bound of its size, and its GOT slot.
MACHINES = {"EM_X86_64": (_decode_x86_stubs, 37), "EM_AARCH64": (_decode_arm64_stubs, 1032)}


def build_stub_symbols(
    machine: str,
    sections: list[tuple[int, bytes]],
    plt_relocations: Column,
    dyn_relocations: Column,
    imports: Column,
    strings: bytes,
    resolvers: SymbolTable,
) -> SymbolTable:
    """`sections` are (address, code) pairs. `plt_relocations` is .rela.plt, and `dyn_relocations` is
    .rela.dyn. `imports` has the offset in `strings` of each dynamic symbol's name.
    """
    decode, irelative = MACHINES[machine]
    parts = [np.zeros((3, 0), np.uint64)]
    for address, code in sections:
        if address + len(code) <= ALL_BITS:
            parts.append(stubs := decode(code, address, plt_relocations["slot"]))
            stubs[1] = stubs[0] + np.minimum(stubs[1], np.uint64(address + len(code)) - stubs[0])
    stubs = np.hstack(parts)
    starts, ends, slots = stubs[:, argsort_integers(stubs[0])]
    np.minimum(ends[:-1], starts[1:], out=ends[:-1])
    names: dict[int, bytes] = {}
    for relocations in (dyn_relocations, plt_relocations):
        used = relocations[get_membership_mask(relocations["slot"], slots)][: len(slots)]
        offsets = np.append(imports, np.intp(len(strings))).take(used["symbol"], mode="clip").tolist()
        import_names = [strings[offset : offset + _MAX_NAME_LENGTH].partition(b"\0")[0] for offset in offsets]
        names.update(zip(used["slot"].tolist(), import_names, strict=True))
        ifuncs = used[used["type"] == irelative]
        for (slot, _, _, addend), resolver in zip(
            ifuncs.tolist(), resolvers.find(ifuncs["addend"]).tolist(), strict=True
        ):
            if resolver >= 0 and resolvers.starts[resolver] == addend:
                names[slot] = resolvers.get_name(resolver).partition("@")[0][:_MAX_NAME_LENGTH].encode()
            else:
                names[slot] = b"*ABS*+%#x" % addend  # as in objdump
    stub_names = [names.get(slot, b"") for slot in slots.tolist()]
    lengths, separator = np.fromiter(map(len, stub_names), np.intp), SUFFIX.encode() + b"\0"
    name_offsets: Indices = np.cumsum(lengths + len(separator)) - lengths - len(separator)
    rows = np.flatnonzero(lengths)
    return SymbolTable(starts[rows], ends[rows], name_offsets[rows], separator.join([*stub_names, b""]))
