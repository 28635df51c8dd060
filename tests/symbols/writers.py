"""Writes jitdump records and zip archives."""

import struct
import zipfile


def encode_header(time=0, flags=0, padding=0, order="<"):
    return struct.pack(f"{order}6IQQ", 0x4A695444, 1, 40, 62, padding, 7, time, flags)


def encode_load(time, address, name, size=64, index=0, order="<"):
    body = struct.pack(f"{order}II4Q", 7, 7, address, address, size, index) + name.encode() + bytes(1 + size)
    return struct.pack(f"{order}IIQ", 0, 16 + len(body), time) + body


def encode_move(time, old_address, address, size=64, index=0):
    return struct.pack("<IIQII5Q", 1, 64, time, 7, 7, address, old_address, address, size, index)


def encode_lines(address, entries):
    body = b"".join(
        struct.pack("<Qii", address + offset, line, 0) + file + b"\0" for offset, line, file in entries
    )
    return struct.pack("<IIQQQ", 2, 32 + len(body), 0, address, len(entries)) + body


def write_archive(path, libraries):
    """Store `libraries` page-aligned, as zipalign does, and return their offsets."""
    offsets = []
    with zipfile.ZipFile(path, "w") as archive:
        for library in libraries:
            member = zipfile.ZipInfo(f"lib/{library.name}")
            header_end = archive.fp.tell() + 30 + len(member.filename) + 4
            member.extra = struct.pack("<HH", 0xD935, -header_end % 4096) + bytes(-header_end % 4096)
            offsets.append(header_end + -header_end % 4096)
            archive.writestr(member, library.read_bytes())
    return offsets
