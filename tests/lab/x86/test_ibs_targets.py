"""IBS on each kind of target. Linux 6.1 opens it only per CPU, so the engines select the target's samples."""

import json
import shlex

import pytest

from tests.lab.views import LIVE_ENGINES, Views, get_only_event, sum_by_key
from tests.lab.x86.scripts import IBS_LOAD, make_ibs_access

pytestmark = pytest.mark.x86_cpus("zen3")


def make_load_command(guest, function, count, *options):
    return guest.emit_command([make_ibs_access(count, f"{function}+4", "table", IBS_LOAD)], *options)


@pytest.fixture(params=LIVE_ENGINES)
def views(request, x86_guest):
    """Meanwhile a process outside the target executes loads in `scan`."""
    with x86_guest.start(make_load_command(x86_guest, "scan", 1, "--repeat", 100_000, "--pause", 20)):
        yield Views(x86_guest, request.param)


def test_command_includes_its_children_and_orphans(x86_guest, views):
    child, orphan = (shlex.join(make_load_command(x86_guest, name, 9)) for name in ("lookup", "insert"))
    event = get_only_event(views.report("mem", ["sh", "-c", f"{child}; ( (sleep 0.2; {orphan}) & ) | cat"]))

    assert sum_by_key(event, "symbol") == {"lookup": 9, "insert": 9}
    assert event["totals"]["filtered"] == 0


def test_running_process(x86_guest, views):
    start_file = x86_guest.create_directory() / "start"
    with x86_guest.start(make_load_command(x86_guest, "lookup", 9, "--after", start_file)) as process:
        wait_for_exit = f"touch {start_file}; while [ -e /proc/{process.pid}/exe ]; do sleep 0.1; done"
        event = get_only_event(views.report(f"mem -p {process.pid}", ["sh", "-c", wait_for_exit]))

    assert sum_by_key(event, "symbol") == {"lookup": 9}


def test_cgroup_includes_a_descendant_that_is_removed_at_once(x86_guest, views):
    cgroup = f"/sys/fs/cgroup/ibs-{views.engine}"
    x86_guest.run(["mkdir", cgroup], check=True)

    def run_in_cgroup(path, function, count):
        command = shlex.join(make_load_command(x86_guest, function, count))
        return shlex.join(["sh", "-c", f"echo $$ > {path}/cgroup.procs; exec {command}"])

    script = [
        run_in_cgroup(cgroup, "lookup", 9),
        f"mkdir {cgroup}/child {cgroup}-sibling",
        run_in_cgroup(f"{cgroup}/child", "insert", 4),
        f"rmdir {cgroup}/child",
        run_in_cgroup(f"{cgroup}-sibling", "scan", 3),
    ]
    event = get_only_event(views.report(f"mem --cgroup {cgroup}", ["sh", "-ec", "; ".join(script)]))

    assert sum_by_key(event, "symbol") == {"lookup": 9, "insert": 4}


def test_precise_cycles_follow_the_filter_and_period_rules_of_ibs(x86_guest, views):
    operations = [make_ibs_access(9, "lookup+4", 0, 0), make_ibs_access(2, 0xFFFFFFFF81000100, 0, 0)]
    event = get_only_event(views.play("profile -e cycles:upp -c 1000 --by symbol", operations))

    assert sum_by_key(event, member="period") == {"lookup": 9 * 992}
    assert event["totals"]["filtered"] == 2


def test_page_size(x86_guest):
    command = make_load_command(x86_guest, "lookup", 9)
    result = x86_guest.tool("mem", "--by", "page_size", "--format", "json", "--", *command, check=True)

    assert sum_by_key(get_only_event(json.loads(result.stdout))) == {4096: 9}
