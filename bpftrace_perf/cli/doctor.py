"""The `doctor` command."""

import os
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby

import click

from bpftrace_perf.cli.terminal import Progress
lazy from bpftrace_perf.cli.output import print_text
lazy from bpftrace_perf.formats.plan import render_plans
lazy from bpftrace_perf.kernel.machine import get_processor, read_perf_sysctl
lazy from bpftrace_perf.kernel.pmus import find_pmus
lazy from bpftrace_perf.model.schema import DoctorFinding, encode_json
lazy from bpftrace_perf.session.doctor import ProbeResult, run_probes


@click.command("doctor")
@click.option("--format", "output_format", type=click.Choice(["table", "json"]), default="table")
def doctor_command(output_format: str) -> None:
    """Run each view on a test workload, and show what this machine supports."""
    findings = []
    with closing(Progress("")) as progress:
        for finding in run_probes():
            progress.show(f"trying {finding.view}")
            findings.append(finding)
    facts = {
        "kernel": os.uname().release,
        "cpu": get_processor().description or None,
        "pmus": list(find_pmus()),
        "perf_event_paranoid": read_perf_sysctl("paranoid", 2),
    }
    if output_format == "json":
        print_text([encode_json(facts | {"findings": list(map(_serialize_finding, findings))}, 1), "\n"])
        return
    head = [f"{name}: {', '.join(fact) if isinstance(fact, list) else fact}" for name, fact in facts.items()]
    print_text(f"{line}\n" for line in [*head, *_render_table(findings)])


def _serialize_finding(finding: ProbeResult) -> DoctorFinding:
    return DoctorFinding(
        view=finding.view,
        field=finding.field,
        answer=finding.answer,
        engine=finding.engine,
        event=finding.event,
        remedy=finding.remedy,
        plan=finding.plan,
    )


def _render_table(findings: list[ProbeResult]) -> Iterator[str]:
    """A cause that several fields share is given once, under the last of them."""
    yield f"\n{'view':<10}{'field':<16}{'works':<16}{'engine':<8}event"
    for remedy, group in groupby(findings, key=lambda finding: finding.remedy):
        for view, field, answer, engine, event, *_ in group:
            yield f"{view:<10}{field:<16}{answer:<16}{engine or '-':<8}{event or '-'}"
        if remedy:
            yield from (f"    {line.strip()}" for line in remedy.splitlines())
    plans = [finding.plan for finding in findings if finding.plan]
    if plans:
        yield "\nHow each was opened; a view's --dry-run shows the same for any query:\n"
        distinct = [plan for index, plan in enumerate(plans) if plan not in plans[:index]]
        yield "".join(render_plans(distinct, "table")).rstrip()
