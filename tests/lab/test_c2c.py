import json
import random
import re

from tests.lab.cache import run_command
from tests.lab.data_sources import FROM_DRIVERS, L1_STORE, data_src
from tests.lab.script import MEM_LOADS, MEM_STORES, Sample, SymbolAddress
from tests.lab.views import get_only_event
from tests.records.reading import read_report

EVENTS = "cpu/mem-loads/pp,cpu/mem-stores/pp"
CONTENDED_SOURCES = [
    data_src(lvl="HIT L3", num="L3", snoop="HITM"),
    data_src(lvl="HIT REM_CCE1", num="L3", remote=True, snoop="HITM"),
    data_src(lvl="HIT", num="L4", remote=True, snoop="HITM"),
    data_src(lvl="HIT L2", num="L2", snoop="PEER"),
    data_src(lvl="HIT REM_CCE2", snoop="PEER"),
]
# perf 6.1 counts a load twice if it is flagged as both a local and a remote cache's, and does not count a HITM at L2.
OTHER_SOURCES = [
    source
    for name, (source, _) in FROM_DRIVERS.items()
    if source & 0x1F == 2 and source >> 5 & 0x440 != 0x440 and name != "POWER neighbour's L2"
]


def run_perf_c2c(recording, *options):
    """Map each cache line address to its numeric columns in perf's Shared Data Cache Line Table."""
    report = run_command("perf", "c2c", "report", "-f", "-i", recording, "--stdio", "--show-all", *options)
    table = report.partition("Shared Data Cache Line Table")[2].partition("Distribution Pareto")[0]
    rows = re.findall(r"^ +\d+ +(0x\w+) +\S+ +\d+ +\S+% +([\d ]+)$", table, re.MULTILINE)
    return {address: list(map(int, numbers.split())) for address, numbers in rows}


def test_counts_equal_perf_c2c(guest):
    rng = random.Random(4)
    samples = []
    for _ in range(3000):
        source = rng.choice([L1_STORE, rng.choice(CONTENDED_SOURCES), rng.choice(OTHER_SOURCES)])
        config = MEM_STORES if source == L1_STORE else MEM_LOADS
        address = SymbolAddress("table", 8 * rng.randrange(96))
        samples.append(
            Sample(SymbolAddress("lookup"), address, period=1, weight=90, data_src=source, config=config)
        )
    recording = guest.create_directory() / "perf.data"
    record = (
        "perf",
        "record",
        "-B",
        "--no-bpf-event",
        "-m8M",
        "-dW",
        "--sample-cpu",
        "-c1",
        "-e",
        EVENTS,
        "-o",
        recording,
    )
    # Both tools sample the same run, so that the addresses are equal.
    live = guest.tool(
        "c2c", "-e", EVENTS, "--format", "json", "--", *record, *guest.emit_command(samples), check=True
    )

    hitm, peer = run_perf_c2c(recording), run_perf_c2c(recording, "-d", "peer")
    expected = {line: (*hitm[line][1:3], peer[line][0], hitm[line][5]) for line in hitm}
    assert len(expected) >= 12
    from_file = read_report(recording, "cacheline", view="c2c")
    for report in (json.loads(live.stdout), from_file):
        count_names = ("local_hitm", "remote_hitm", "peer_hits", "stores")
        assert {
            row["keys"]["cacheline"]: tuple(map(row.get, count_names))
            for row in get_only_event(report)["rows"]
        } == expected
        # perf's "total loads" adds up its level columns, which leave out some loads and have others twice.
        assert sum(row["loads"] for row in get_only_event(report)["rows"]) == sum(
            s.config == MEM_LOADS for s in samples
        )
