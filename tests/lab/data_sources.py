"""Values of union perf_mem_data_src, and the labels that a report must give them."""

import re

KEYS = ("op", "level", "tlb", "snoop", "lock", "block")


def _make_flags(shift, names):
    return {name: 1 << shift + bit for bit, name in enumerate(names.split())}


# As in include/uapi/linux/perf_event.h.
OP = _make_flags(0, "NA LOAD STORE PFETCH EXEC")
LVL = _make_flags(5, "NA HIT MISS L1 LFB L2 L3 LOC_RAM REM_RAM1 REM_RAM2 REM_CCE1 REM_CCE2 IO UNC")
SNOOP = _make_flags(19, "NA NONE HIT MISS HITM") | _make_flags(38, "FWD PEER")
LOCK = _make_flags(24, "NA LOCKED")
TLB = _make_flags(26, "NA HIT MISS L1 L2 WK OS")
BLK = _make_flags(40, "NA DATA ADDR")
_LEVEL_NUMBERS = "L1 L2 L3 L4 L2_MHB MSC L0 UNC CXL IO ANY_CACHE LFB RAM PMEM NA"
LVLNUM = {name: number << 33 for number, name in enumerate(_LEVEL_NUMBERS.split(), 1)}
HOPS = {str(hops): hops + 1 << 43 for hops in range(4)}
REMOTE = 1 << 37


def data_src(op="LOAD", lvl="", num="", remote=False, hops="", snoop="", tlb="", lock="", blk=""):
    """Each field is the names of its values, with spaces between."""
    fields = [(OP, op), (LVL, lvl), (LVLNUM, num), (HOPS, hops), (SNOOP, snoop), (TLB, tlb)]
    fields += [(LOCK, lock), (BLK, blk)]
    return REMOTE * remote + sum(values[name] for values, names in fields for name in names.split())


L1_LOAD = data_src(lvl="HIT L1", num="L1")
L3_LOAD = data_src(lvl="HIT L3", num="L3")
RAM_LOAD = data_src(lvl="HIT LOC_RAM", num="RAM")
L1_STORE = data_src("STORE", lvl="HIT L1", num="L1")
LEVELS = {L1_LOAD: "L1", L3_LOAD: "L3", RAM_LOAD: "RAM", L1_STORE: "L1"}

_LEVEL_NAMES = [name for name in LVL if name not in ("HIT", "MISS")]
_CACHES = ("L1", "L2", "L3", "L4", "ANY_CACHE")
_MEMORIES = ("RAM", "PMEM", "CXL", "IO")

EVERY_VALUE = (
    *(data_src(op) for op in ("", *OP)),
    *(data_src(lvl=f"{level_name} {outcome}") for level_name in _LEVEL_NAMES for outcome in ("", "HIT")),
    *(data_src(lvl=f"{level_name} MISS") for level_name in ("", "L1", "LFB", "L2", "L3")),
    *(data_src(lvl=outcome, num=number) for number in LVLNUM for outcome in ("", "HIT", "MISS")),
    *(
        data_src(lvl="HIT", num=number, remote=True, hops=hops)
        for number in _CACHES + _MEMORIES
        for hops in ("", *HOPS)
    ),
    *(data_src(snoop=snoop) for snoop in (*SNOOP, "NONE MISS")),
    *(data_src(op, lock=lock) for op in ("LOAD", "STORE", "NA") for lock in ("", *LOCK)),
    *(data_src(tlb=tlb) for tlb in ("NA", "HIT", "MISS", "WK", "OS", "MISS WK", "MISS OS", "HIT WK")),
    *(data_src(tlb=f"{tlb} {outcome}") for tlb in ("L1", "L2", "L1 L2") for outcome in ("HIT", "MISS")),
    *(data_src(blk=blk) for blk in (*BLK, "DATA ADDR")),
)

_UNSET = {"snoop": "NA", "tlb": "NA", "lock": "NA"}
_NULL_LABELS = dict.fromkeys(KEYS)


def _make_hit_case(level, lvl="", num="", **fields):
    return data_src(lvl=f"HIT {lvl}", num=num, **fields), {"op": "load", "level": level}


def _add_labels(case, **labels):
    return case[0], case[1] | labels


# Each is a data_src value that the driver writes, with the labels that its source's comments and names call for.
FROM_DRIVERS = {
    "no data, Linux 6.1": (0x05080021, _NULL_LABELS),
    "no data, Linux 6.12": (0x1E05080021, _NULL_LABELS),
    # arch/x86/events/intel/ds.c
    "Intel unknown source": (data_src(lvl="MISS", num="L3", snoop="NA"), {"level": "L3 miss", "snoop": None}),
    "Intel L1, locked": _add_labels(
        _make_hit_case("L1", "L1", "L1", snoop="NONE", tlb="HIT L1 L2", lock="LOCKED", blk="NA"),
        snoop="none",
        tlb="L1 or L2 hit",
        lock="locked",
        block=None,
    ),
    "Intel fill buffer, blocked": _add_labels(
        _make_hit_case("LFB", "LFB", "LFB", tlb="MISS L2", blk="DATA"),
        tlb="miss",
        lock="unlocked",
        block="data",
    ),
    "Intel L3, modified elsewhere": _add_labels(_make_hit_case("L3", "L3", "L3", snoop="HITM"), snoop="HITM"),
    "Intel RAM": _add_labels(
        _make_hit_case("RAM", "LOC_RAM", "RAM", snoop="NONE MISS"), snoop="none or miss"
    ),
    "Intel I/O": _make_hit_case("IO", "IO", "NA"),
    "Intel uncached": _make_hit_case("uncached", "UNC", "NA"),
    "Sandy Bridge remote cache": _make_hit_case("remote cache", "REM_CCE1", "L3", remote=True, snoop="HITM"),
    "Sandy Bridge remote RAM, shared": _make_hit_case(
        "remote RAM", "REM_RAM1", "L3", remote=True, snoop="HIT"
    ),
    "Sandy Bridge remote RAM, exclusive": _make_hit_case("remote RAM", "REM_RAM1", "RAM", remote=True),
    "Sandy Bridge store": (
        data_src("STORE", lvl="L1 MISS", snoop="NA", tlb="L2 HIT"),
        {"op": "store", "level": "L1 miss", "tlb": "L2 hit"},
    ),
    "Haswell store": (data_src("STORE", lvl="L1 HIT", num="NA", **_UNSET), {"op": "store", "level": "L1"}),
    "Haswell load": (data_src(lvl="NA", num="NA", **_UNSET), _NULL_LABELS | {"op": "load"}),
    "Skylake L4": _make_hit_case("L4", num="L4"),
    "Skylake remote L4": _make_hit_case("remote cache", num="L4", remote=True),
    "Skylake PMEM": _make_hit_case("PMEM", num="PMEM"),
    "Skylake remote PMEM": _make_hit_case("remote PMEM", num="PMEM", remote=True),
    "Skylake remote RAM": _make_hit_case("remote RAM", num="RAM", remote=True),
    "Skylake forwarded": _add_labels(
        _make_hit_case("remote cache", num="ANY_CACHE", remote=True, snoop="FWD"), snoop="forward"
    ),
    "Lion Cove miss buffer": _make_hit_case("L2 MHB", num="L2_MHB"),
    "Lion Cove memory-side cache": _make_hit_case("memory-side cache", num="MSC"),
    # arch/x86/events/amd/ibs.c
    "IBS not a load or store": (data_src("NA", lvl="NA", num="NA", **_UNSET), _NULL_LABELS),
    "IBS L2, Linux 6.1": _add_labels(
        _make_hit_case("L2", "L2", tlb="L1 HIT", lock="NA"), tlb="L1 hit", lock=None
    ),
    "IBS RAM, Linux 6.1": _make_hit_case("RAM", "LOC_RAM"),
    "IBS remote RAM, Linux 6.1": _make_hit_case("remote RAM", "REM_RAM1"),
    "IBS far cache, Linux 6.1": _make_hit_case("remote cache", "REM_CCE2"),
    "IBS Zen 3 cache in the node": _make_hit_case("cache", "L3 REM_CCE1", "ANY_CACHE", hops="0"),
    "IBS near cache": _make_hit_case("peer cache", "REM_CCE1", "ANY_CACHE", remote=True, hops="0"),
    "IBS far cache": _make_hit_case("remote cache", "REM_CCE2", "ANY_CACHE", remote=True, hops="1"),
    "IBS remote RAM": _make_hit_case("remote RAM", "REM_RAM1", "RAM", remote=True, hops="1"),
    "IBS uncached": _make_hit_case("uncached", "UNC", "UNC"),
    "IBS CXL": (data_src(num="CXL"), {"level": "CXL"}),
    "IBS remote CXL": (data_src(num="CXL", remote=True, hops="1"), {"level": "remote CXL"}),
    # arch/powerpc/perf/isa207-common.c
    "POWER not a load or store": (0, _NULL_LABELS),
    "POWER no source": (data_src("NA LOAD", lvl="NA", num="NA", **_UNSET), _NULL_LABELS | {"op": "load"}),
    "POWER L1 miss": (data_src(lvl="MISS L1"), {"level": "L1 miss"}),
    "POWER neighbour's L2": _make_hit_case("peer cache", "L2", "L2", remote=True, hops="0", snoop="HITM"),
    "POWER9 RAM": _add_labels(_make_hit_case("RAM", "LOC_RAM", snoop="HIT"), snoop="hit"),
    "POWER9 distant RAM": _make_hit_case("remote RAM", "REM_RAM2", snoop="HIT"),
    "POWER9 remote cache": _make_hit_case("remote cache", "REM_CCE2", snoop="HITM"),
    "POWER10 RAM on another board": _make_hit_case("remote RAM", "REM_RAM2", "RAM", remote=True, hops="3"),
    "POWER10 cache in another socket": _make_hit_case(
        "remote cache", "REM_CCE1", "ANY_CACHE", remote=True, hops="2"
    ),
}

_PERF_FIELDS = re.compile(r"\|OP (.*)\|LVL (.*)\|SNP (.*)\|TLB (.*)\|LCK (Yes|No|N/A)(?:\|B?L?K? *(.*))?")
_PERF_OPS = {"LOAD": "load", "STORE": "store", "PFETCH": "prefetch", "EXEC": "exec", "N/A": None, "No": None}
_PERF_SNOOPS = {"N/A": None, "HitM": "HITM", "Fwd": "forward"}
_PERF_BLOCKS = {"N/A": None, "Data": "data", "Addr": "address", "Data Addr": "data and address"}
_PERF_LEVELS = {
    "LFB/MAB": "LFB",
    "Local RAM": "RAM",
    "I/O": "IO",
    "Uncached": "uncached",
    "Any cache": "cache",
    # perf 6.1 has no names for these numbers.
    "L5": "L2 MHB",
    "L6": "memory-side cache",
    "L7": "L0",
    "L8": "uncached",
}


def parse_perf_labels(text):
    """Convert perf's data_src `text` to this project's labels."""
    op, level, snoop, tlb, lock, block = _PERF_FIELDS.fullmatch(text).groups()
    if block in (None, "", "N", "N/"):  # perf truncates the text at 100 characters
        block = "N/A"
    # perf says "No" even of a sample that is not a memory access.
    unlocked = "unlocked" if op in ("LOAD", "STORE") else None
    return {
        "op": _PERF_OPS[op],
        "level": _parse_perf_level(level),
        "tlb": _parse_perf_tlb(tlb),
        "snoop": _PERF_SNOOPS.get(snoop, snoop.lower()),
        "lock": {"Yes": "locked", "No": unlocked, "N/A": None}[lock],
        "block": _PERF_BLOCKS[block],
    }


def _parse_perf_level(text):
    if text.startswith("L3 or Remote Cache (1 hop)"):  # IBS before Zen 4: a cache in the same node
        return "L3"
    if "Remote Cache (" in text:
        return "remote cache"
    if "Remote RAM (" in text:
        return "remote RAM"
    level_names = re.findall(r"L\d|LFB/MAB|Local RAM|RAM|I/O|Uncached|Any cache|PMEM|CXL", text)
    level_name = _PERF_LEVELS.get(level_names[-1], level_names[-1]) if level_names else None
    if text.endswith("miss"):
        return f"{level_name} miss" if level_name else "miss"
    if not text.startswith("Remote"):
        return level_name
    if level_name in _MEMORIES:
        return f"remote {level_name}"
    return "peer cache" if "core, same node" in text else "remote cache"


def _parse_perf_tlb(text):
    for word, label in {"Walker hit": "hit", "Walker": "walk", "Fault": "fault", "miss": "miss"}.items():
        if word in text:
            return label
    return text.removeprefix("N/A").strip() or None
