"""Seeded mutations that preserve enough structure to get past a parser's first checks."""

import json
import re

_BOUNDARY_VALUES = [
    0,
    1,
    7,
    8,
    0x7F,
    0xFF,
    0xFFF8,
    0xFFFF,
    1 << 20,
    2**31 - 1,
    1 << 31,
    2**32 - 1,
    2**63 - 1,
    1 << 63,
]
_BOUNDARY_VALUES += [2**64 - 8, 2**64 - 1]
_TOKENS = [
    *"()[]{}\"'\\/,:=~!&|*?#@.-+%<> \t\r\n\0",
    "é",
    "\ufeff",
    "²",
    "٣",
    "0",
    "-1",
    "0x",
    "1e999",
    "nan",
]
_TOKENS += ["9" * 20, "9" * 5000, "f" * 17, "true", "[]", "{}", "(" * 200, ""]
_VALUES = [None, True, -1, 0, 1, 1.5, 2**63, 2**64 - 1, 2**64, 10**400, 1e99, float("nan"), float("inf")]
_VALUES += ["", "x", "7", "0x", "é\n", "\ud800", [], {}, [[]], [None], {"x": 1}]


def mutate_bytes(content, rng, ranges=()):
    """`ranges` are the (offset, size) pairs to mutate; the default is all of `content`."""
    content = bytearray(content or b"\0")
    for _ in range(rng.randint(1, 6)):
        start, size = rng.choice(ranges or [(0, len(content))])
        width = rng.choice([1, 1, 2, 4, 8, 8])
        index = start + rng.randrange(size) // width * width
        value = rng.choice([rng.choice(_BOUNDARY_VALUES), rng.getrandbits(64), rng.randrange(100)])
        content[index : index + width] = value.to_bytes(8, "little")[:width][:: rng.choice([1, 1, 1, -1])]
    return bytes(content if rng.random() < 0.95 else content[: rng.randrange(len(content))])


def mutate_tokens(content, rng):
    tokens = re.findall(r"\w+|\W", content.decode(errors="surrogateescape")) or [""]
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(tokens))
        tokens[index : index + rng.randint(0, 1)] = [rng.choice(rng.choice([_TOKENS, tokens]))]
    return "".join(tokens).encode(errors="surrogateescape")


def _iter_members(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _iter_members(container[key])


def mutate_json(content, rng):
    try:
        root = [json.loads(content)]
        members = list(_iter_members(root))
    except ValueError, RecursionError:
        return mutate_tokens(content, rng)
    if rng.random() < 0.1:
        return mutate_tokens(content, rng)
    # Choose the member name first, or histogram buckets would get most mutations.
    name = rng.choice(sorted({str(key) for _, key in members}))
    container, key = rng.choice([member for member in members if str(member[1]) == name])
    choice, (other, other_key) = rng.random(), rng.choice(members)
    if choice < 0.15 and container is not root:
        del container[key]
    elif choice < 0.3:
        container[key] = json.loads(json.dumps(other[other_key]))
    elif choice < 0.5 and isinstance(container[key], str):
        container[key] = mutate_tokens(ascii(container[key])[1:-1].encode(), rng).decode()
    else:
        container[key] = rng.choice(_VALUES)
    return json.dumps(root[0]).encode()
