"""LBR call stacks, stitching, blocks and the targets of indirect branches."""

import json
import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

from tests.lab import lbr_model, perf_oracle
from tests.lab.script import Branch, Sample, SymbolAddress
from tests.lab.views import also_from_a_recording, get_only_event, index_rows_by_key
from tests.tool import run_cli

STITCH_ARGUMENTS = ("profile", "--stitch-lbr", "--by", "addr", "--format", "json")
SAMPLES_PER_RUN = 400


def assign_unique_addresses(samples):
    return [replace(sample, addr=index) for index, sample in enumerate(samples, 1)]


def parse_stacks(text):
    rows = get_only_event(json.loads(text))["rows"]
    return [tuple(row["keys"]["stack"]) for row in sorted(rows, key=lambda row: int(row["keys"]["addr"], 16))]


def test_stitching_is_at_least_as_accurate_as_perf(guest):
    sample_pairs = [
        pair for run in lbr_model.RUNS for pair in lbr_model.generate_samples(*run, SAMPLES_PER_RUN)
    ]
    samples, true_stacks = zip(*sample_pairs, strict=True)
    command = guest.emit_command(assign_unique_addresses(samples))
    with guest.override_pmu_name("skylake"):
        live = guest.tool(*STITCH_ARGUMENTS, "-e", "cycles", "-c", "1", "--", *command, check=True)
        recording = perf_oracle.record(guest, "-e cycles -c 1 -d --call-graph lbr", command)
    perf_output = perf_oracle.run_script(recording, "--stitch-lbr", "--max-stack", "2000", "-F", "tid,ip,sym")
    perf_stacks = [
        tuple(line.split()[1] for line in reversed(block.splitlines()[1:]))
        for block in perf_output.strip().split("\n\n")
    ]
    tool_stacks = parse_stacks(live.stdout)

    assert "using the raw engine: LBR call stacks" in live.stderr
    assert parse_stacks(run_cli(*STITCH_ARGUMENTS, "-i", recording).stdout) == tool_stacks
    for index, run in enumerate(lbr_model.RUNS):
        part = slice(index * SAMPLES_PER_RUN, (index + 1) * SAMPLES_PER_RUN)
        tool_score, perf_score = (
            lbr_model.score_stacks(stacks[part], true_stacks[part]) for stacks in (tool_stacks, perf_stacks)
        )
        print(f"{run}: bpftrace-perf {tool_score}, perf's {perf_score}")
        assert perf_score.complete > sum(
            len(s.branches) + 1 == len(t) for s, t in sample_pairs[part]
        )  # perf did stitch
        assert tool_score.complete >= perf_score.complete
        assert tool_score.incorrect <= perf_score.incorrect


def test_architectural_lbr_is_not_stitched(guest):
    sample_pairs = lbr_model.generate_samples("tree", 24, 40)
    result = guest.tool(
        *STITCH_ARGUMENTS,
        "--",
        *guest.emit_command(assign_unique_addresses(s for s, _ in sample_pairs)),
        check=True,
    )

    assert "not stitched: on this CPU (granite_rapids) hw_idx" in result.stderr
    assert parse_stacks(result.stdout) == [
        true_stack[-len(s.branches) - 1 :] for s, true_stack in sample_pairs
    ]


@also_from_a_recording
def test_blocks_have_expected_counts_and_cycles(views):
    rng, addresses = random.Random(1), [0x1000, 0x1010, 0x1040, 0x100FFF, 0x101000, 0xFFFFFFFF81000000]
    samples = [
        Sample(
            branches=tuple(Branch(*rng.choices(addresses, k=2), cycles=rng.randint(1, 99)) for _ in range(n))
        )
        for n in [*range(33)] * 3
    ]
    wrong_path_branch = Branch(0x2000, 0x2010, spec=1)
    counts, cycles = Counter(), Counter()
    for sample in samples:
        for newer, older in pairwise(sample.branches):
            if 0 <= newer.from_ - older.to < 1 << 20:
                counts[hex(older.to), hex(newer.from_)] += 1
                cycles[hex(older.to), hex(newer.from_)] += newer.cycles
    samples.append(Sample(branches=(Branch(0x2020, 0x2000), wrong_path_branch)))

    rows = index_rows_by_key(get_only_event(views.play("branches --blocks", samples)), "start", "from")

    assert {key: (row["count"], row["cycles"]) for key, row in rows.items()} == {
        key: (counts[key], cycles[key]) for key in counts
    }


@also_from_a_recording
def test_indirect_branch_targets_have_expected_shares(views):
    def make_samples(source, target, branch_type, count, period=1):
        return [
            Sample(
                period=period,
                branches=(Branch(SymbolAddress(source), SymbolAddress(target), type=branch_type),),
            )
        ] * count

    samples = make_samples("serve", "lookup", 5, 3, period=3) + make_samples("serve", "insert", 5, 1)
    samples += (
        make_samples("parse", "scan", 3, 5)
        + make_samples("scan", "flush", 4, 9)
        + make_samples("flush", "scan", 6, 9)
    )

    rows = index_rows_by_key(
        get_only_event(views.play("branches --targets", samples)), "from_symbol", "to_symbol"
    )

    assert [(*key, row["source_share"]) for key, row in rows.items()] == [
        ("serve", "lookup", 0.9),
        ("serve", "insert", 0.1),
        ("parse", "scan", 1.0),
    ]
