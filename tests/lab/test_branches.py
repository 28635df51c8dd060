"""`branches`: the records of a branch stack."""

import random
import re
from dataclasses import replace

import pytest

from tests.lab import perf_oracle
from tests.lab.expected import assert_rows, branch_type, build_branch_rows
from tests.lab.script import (
    BRANCH_FLAGS,
    CYCLES,
    FUNCTIONS,
    MAX_BRANCHES,
    Branch,
    Member,
    Sample,
    SymbolAddress,
)
from tests.lab.views import also_from_a_recording, get_only_event, index_rows_by_key, sum_by_key

BY_ADDRESS = "branches --by from,to,branch_type"
TYPE_SAVE = 1 << 16
EMPTY_SLOT = Branch(0, 0, predicted=1)  # as Intel's driver leaves one


def addresses(branch):
    """An end that the hardware did not record is 0, and null in the report."""
    return tuple(hex(address) if address else None for address in (branch.from_, branch.to))


def symbols(branch):
    return branch.from_.symbol, branch.to.symbol


def random_samples(count, addresses):
    rng = random.Random(1)

    def branch():
        flags = {name: rng.getrandbits(width) for name, (_, width) in BRANCH_FLAGS.items()}
        flags["predicted"] &= not flags["mispredicted"]  # no driver sets both
        flags["cycles"] = rng.choice([0, 1, 0xFFFF, flags["cycles"]])
        return Branch(rng.choice(addresses), rng.choice(addresses), **flags)

    return [
        Sample(
            period=rng.randint(1, 10**6),
            branches=tuple(branch() for _ in range(rng.randint(1, MAX_BRANCHES))),
        )
        for _ in range(count)
    ]


def make_branch_samples(source, times, mispredicted, period=1):
    return [
        Sample(
            period=period,
            branches=(Branch(source, SymbolAddress("flush"), n < mispredicted, n >= mispredicted, cycles=6),),
        )
        for n in range(times)
    ]


@pytest.mark.parametrize(("name", "mispredicted"), [("lbr-4.14.data", 21), ("lbr-amd-zen4-spec.data", 9)])
def test_real_branch_records_read_as_in_perf(views, name, mispredicted):
    recording = perf_oracle.require_real_recording(name)
    samples = perf_oracle.read_samples(recording)
    event = get_only_event(views.play(BY_ADDRESS, samples))

    assert event["totals"]["samples"] == len(samples)
    assert sum(row["mispredicted"] for row in event["rows"]) == mispredicted
    expected = build_branch_rows(perf_oracle.read_printed_branches(recording), addresses)
    assert_rows(index_rows_by_key(event, "from", "to"), expected)


def test_every_flag_reads_as_in_perf(guest, views):
    workload = guest.emit_command(random_samples(400, [0, 0x401000, 0x7F00_0000_1234, 0xFFFFFFFF81000010]))
    recording = perf_oracle.record(guest, "-e cycles --period --branch-filter any,save_type", workload)
    event = get_only_event(views.report(BY_ADDRESS, workload))

    assert guest.last_attr()["branch_sample_type"] & TYPE_SAVE
    assert len(sum_by_key(event, "branch_type")) == 23
    expected = build_branch_rows(
        perf_oracle.read_samples(recording), lambda branch: (*addresses(branch), branch_type(branch))
    )
    assert_rows(index_rows_by_key(event), expected)


@also_from_a_recording
def test_empty_slots_and_missing_stacks_are_not_branches(views):
    samples = [
        Sample(period=1, branches=(EMPTY_SLOT, Branch(1, 2), EMPTY_SLOT, Branch(0, 3), Branch(4, 0))),
        Sample(period=1, branches=(EMPTY_SLOT,) * MAX_BRANCHES),
        Sample(period=1),
        Sample(period=1, branches=(Branch(5, 6),), unfilled=Member.BRANCH_STACK),
    ]
    report = views.play(BY_ADDRESS, samples)
    event = get_only_event(report)

    unreported = {"count": 1, **dict.fromkeys(["mispredicted", "mispredict_rate", "cycles", "mean_cycles"])}
    expected = dict.fromkeys([("0x1", "0x2"), (None, "0x3"), ("0x4", None)], unreported)
    assert_rows(index_rows_by_key(event, "from", "to"), expected)
    assert event["totals"].items() >= {"samples": 1, "branches": 3, "without_branches": 3}.items()
    assert "3 samples had no branch records" in report["notes"]


def test_source_and_target_are_symbolized_by_default(guest, views):
    samples = random_samples(200, [SymbolAddress(function, 8) for function in FUNCTIONS])
    event = get_only_event(views.play("branches", samples))

    assert (event["event"], event["by"]) == (
        "cycles",
        ["from_symbol", "to_symbol", "from", "to", "from_code", "to_code"],
    )
    assert_rows(index_rows_by_key(event, "from_symbol", "to_symbol"), build_branch_rows(samples, symbols))
    shares = [row["share"] for row in event["rows"]]
    assert shares == sorted(shares, reverse=True)


def test_a_precise_event_with_a_fixed_period_stays_out_of_large_pebs(views):
    samples = [Sample(branches=(Branch(1, 2),), config=CYCLES)] * 300

    assert (
        get_only_event(views.play(f"{BY_ADDRESS} -e cycles:pp -c 1000", samples))["totals"]["branches"] == 300
    )


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ("--sort rate", ["scan", "insert", "lookup", "parse"]),
        ("--sort rate --min-count 1", ["parse", "scan", "insert", "lookup"]),
        ("--sort rate --min-count 50", ["insert", "lookup", "scan", "parse"]),
    ],
)
def test_rare_branches_do_not_head_the_list_by_rate(views, options, order):
    samples = make_branch_samples(SymbolAddress("lookup"), 200, 10) + make_branch_samples(
        SymbolAddress("insert"), 50, 15
    )
    samples += make_branch_samples(SymbolAddress("scan"), 20, 10) + make_branch_samples(
        SymbolAddress("parse"), 2, 2
    )

    assert (
        list(index_rows_by_key(get_only_event(views.play(f"branches {options}", samples)), "from_symbol"))
        == order
    )


@also_from_a_recording
def test_a_filter_picks_single_branches(views):
    def passes(branch):
        return branch.cycles > 1 and (branch.mispredicted or branch.to.symbol == "scan")

    samples = random_samples(200, [SymbolAddress(function, 8) for function in FUNCTIONS])
    where = "cycles > 1 and (prediction == mispredicted or to_symbol == scan)"
    event = get_only_event(views.play(f"branches --where '{where}'", samples))

    matching = [replace(sample, branches=tuple(filter(passes, sample.branches))) for sample in samples]
    assert_rows(index_rows_by_key(event, "from_symbol", "to_symbol"), build_branch_rows(matching, symbols))
    assert sum(event["totals"][name] for name in ("samples", "filtered", "without_branches")) == len(samples)


@also_from_a_recording
def test_each_branch_gets_its_samples_stack(views):
    branches = (
        Branch(SymbolAddress("lookup"), SymbolAddress("insert")),
        *[Branch(SymbolAddress("parse"), SymbolAddress("flush"))] * 31,
    )
    samples = [Sample(SymbolAddress("lookup", 4), branches=branches, callers=("serve",))] * 3
    samples += [Sample(SymbolAddress("lookup", 4), branches=branches[:1], callers=("serve", "scan"))] * 2
    event = get_only_event(views.play("branches -g --by from_symbol", samples))

    counts = sum_by_key(event, member="count")
    assert {(source, stack[stack.index("main") :]): count for (source, stack), count in counts.items()} == {
        ("lookup", ("main", "serve", "lookup")): 3,
        ("parse", ("main", "serve", "lookup")): 93,
        ("lookup", ("main", "serve", "scan", "lookup")): 2,
    }


@also_from_a_recording
def test_the_table_has_counts_rates_and_cycles(views):
    table = views.table(
        "branches",
        make_branch_samples(SymbolAddress("lookup"), 30, 3)
        + make_branch_samples(SymbolAddress("scan"), 10, 5),
    )

    assert "40 samples, 40 branches" in table
    assert re.search(r"75\.0% +30 +10\.0% +6\.0 .*lookup.*flush", table), table
    assert re.search(r"25\.0% +10 +50\.0% +6\.0 .*scan.*flush", table), table
