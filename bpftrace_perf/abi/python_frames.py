"""What bpf/python_frames.h passes to user space: the key field `python`, and records in a ring buffer.

A *frame* is one word: FRAME, ENTRY, a hash that identifies the code object, and the index of the current code unit.
The field `python` is 0 for a thread without Python frames. Otherwise it is the innermost frame, or in a query
with stacks the key of a stack record.

A stack record is its key, then its frames, innermost first. A code record is CODE_HEADER, then the qualified
name, the path and the line table. Its key is a frame without ENTRY and the index.
"""

import struct

DSO_NAME = "[python]"

FRAME = 1 << 63
ENTRY = 1 << 62  # the outermost frame of one call of _PyEval_EvalFrameDefault
CODE_SHIFT = 18
INDEX_MASK = (1 << CODE_SHIFT) - 1  # also the index of a code unit that is out of range
CODE_MASK = ENTRY - 1 - INDEX_MASK

STACK = 1 << 62  # set in the key of a stack record, which lacks FRAME
TRUNCATED = 1 << 61  # set in that key if outer frames are missing

# Key, first line, bytes of the name, the path and the line table, and bytes per character of the name and the path.
CODE_HEADER = struct.Struct("<QiHHIHH")

MAX_FRAMES = 1024
MAX_THREADS = 8192
STRING_BYTES = 4096
LINE_TABLE_BYTES = 1 << 17
COPY_BYTES = 256  # the limit on the offset of a member that the program reads from a copied struct
