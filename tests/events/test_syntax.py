import random
import re
import subprocess
from contextlib import suppress

import pytest

from bpftrace_perf.abi.perf_event import Flag
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.events.syntax import parse_event, split_events
from bpftrace_perf.kernel.pmus import find_pmus

# Formats as arch/x86/events/intel/core.c and arch/x86/events/amd/core.c declare them.
SYSFS = {
    "cpu/type": "4",
    "cpu/format/event": "config:0-7",
    "cpu/format/umask": "config:8-15",
    "cpu/format/inv": "config:23",
    "cpu/format/cmask": "config:24-31",
    "cpu/format/ldlat": "config1:0-15",
    "cpu/events/mem-loads": "event=0xcd,umask=0x1,ldlat=3",
    "split/type": "11",
    "split/format/core": "config1:0-15",
    "split/events/of-a-core": "event=0x1,core=?",
    "split/format/event": "config:0-7,32-35",
}


@pytest.fixture(scope="module")
def pmus(tmp_path_factory):
    devices = tmp_path_factory.mktemp("devices")
    for name, text in SYSFS.items():
        (devices / name).parent.mkdir(parents=True, exist_ok=True)
        (devices / name).write_text(text + "\n")
    return find_pmus(str(devices))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cpu/event=0xa8,umask=0x1,inv,cmask=1/", (4, 0x18001A8, 0)),
        ("cpu/mem-loads/", (4, 0x1CD, 3)),
        ("split/of-a-core,core=5/", (11, 1, 5)),
        ("mem-loads:pp", (4, 0x1CD, 3)),
        ("cpu/mem-loads,ldlat=30/P", (4, 0x1CD, 30)),
        ("cpu/ldlat=48,mem-loads/", (4, 0x1CD, 48)),
        ("cpu/config=0x1234,config1=5/u", (4, 0x1234, 5)),
        ("cpu/r1a8/", (4, 0x1A8, 0)),
        ("split/event=0x28f/", (11, 0x2_0000_008F, 0)),
    ],
)
def test_terms_are_encoded_by_sysfs_format(pmus, text, expected):
    attr = parse_event(text, pmus).attr
    assert (attr.type, attr.config, attr.config1) == expected


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("cpu/evnt=1/", "'event'"),
        ("mem-laods", "'mem-loads'"),
        ("cpu/event=0x100/", "at most 0xff"),
        ("cpu/event=x/", "not a number"),
        ("cpu/event=1", "two slashes"),
        ("split/of-a-core/", "needs a value for its term core"),
        ("cycles:pppp", "three p"),
        ("{cycles,instructions}", "braces"),
        ("mem:", "mem:ADDRESS"),
    ],
)
def test_invalid_event_is_a_usage_error(pmus, text, hint):
    with pytest.raises(UsageError, match=re.escape(hint)):
        parse_event(text, pmus)


def test_commas_split_events_but_not_terms():
    events = ["cycles:u", "cpu/event=1,umask=2/pp", "mem:0x1000/8:w", "mem:0x2000/4", "cs/period=2/"]
    assert split_events(",".join(events)) == events


def test_random_input_does_not_crash_the_parser(pmus):
    rng = random.Random(0)
    tokens = ["cpu/", "mem:", "cs", "event", "period", "mem-loads", "r", "0x", "9" * 20, *"1/,:=?upw ²"]
    for _ in range(1000):
        with suppress(ProfilerError):
            for text in split_events("".join(rng.choices(tokens, k=rng.randrange(7)))):
                parse_event(text, pmus)


def get_perf_attr(text):
    """perf prints the members that are not 0 before it tries to open the event, so no PMU is needed."""
    stderr = subprocess.run(
        ["perf", "stat", "-vv", "-e", text, "true"], capture_output=True, text=True
    ).stderr
    assert "perf_event_attr:" in stderr, stderr
    block = stderr.partition("perf_event_attr:")[2].partition("-----")[0]
    members = re.findall(r"^ +(?:\{ \w+, )?(\w+)(?: \})? +(0x[0-9a-f]+|\d+)\b", block, re.MULTILINE)
    return {name: int(value, 0) for name, value in members}


@pytest.mark.parametrize(
    "text",
    [
        *("cycles", "instructions:u", "branch-misses:k", "ref-cycles:uk", "cache-misses:upp", "bus-cycles"),
        *(
            "stalled-cycles-backend",
            "cpu-clock",
            "task-clock",
            "faults:u",
            "major-faults",
            "cs",
            "migrations",
        ),
        *("L1-dcache-load-misses", "LLC-stores", "dTLB-load-misses", "node-prefetches", "branch-loads"),
        *("r1a8:p", "software/config=5/k", "mem:0x1000", "mem:0x1000/8:w", "mem:0x1000:x", "mem:4096/2:rw:u"),
    ],
)
@pytest.mark.usefixtures("needs_root")
def test_attr_matches_perf(text):
    attr, expected = parse_event(text, find_pmus()).attr, get_perf_attr(text)
    actual = {name: getattr(attr, name) for name in ("type", "config", "config1", "config2", "bp_type")}
    actual["precise_ip"] = attr.precise_ip
    for flag in (Flag.EXCLUDE_USER, Flag.EXCLUDE_KERNEL, Flag.EXCLUDE_HV):
        actual[flag.name.lower()] = int(bool(attr.flags & flag))
    if expected.get("type", 0) in (0, 3):
        expected["config"] = (
            expected.get("config", 0) & 0xFFFFFFFF
        )  # on a hybrid CPU the top half names a PMU
    assert actual == {name: expected.get(name, 0) for name in actual}
