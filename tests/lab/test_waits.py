"""`offcpu` and `profile --wall` on the targets that need a machine of their own."""

import json

import pytest

pytestmark = pytest.mark.full
CGROUP = "/sys/fs/cgroup/waits"


@pytest.fixture
def sleeper_pid(guest):
    """A process that sleeps throughout the test, alone in CGROUP."""
    sleeper = f"setsid sh -c 'echo $$ >{CGROUP}/cgroup.procs; exec sleep 600' </dev/null >/tmp/sleeper 2>&1"
    script = f"mkdir -p {CGROUP}; {sleeper} & until grep . {CGROUP}/cgroup.procs; do sleep 1; done; sleep 2"
    pid = int(guest.run(script, check=True).stdout)
    yield pid
    guest.run(f"kill {pid}; while grep -q . {CGROUP}/cgroup.procs; do sleep 1; done")


@pytest.mark.parametrize("call", ["offcpu -a", f"profile --wall --cgroup {CGROUP}"])
def test_sleeping_process_counts_for_the_whole_run(views, sleeper_pid, call):
    result = views.guest.tool(
        *views.build_arguments(f"{call} --by pid,state,symbol --format json --duration 2")
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    rows = report["events"][0]["rows"]
    [row] = (row for row in rows if row["keys"]["pid"] == sleeper_pid)
    assert row["keys"]["state"] == "sleeping"
    assert row["period"] == pytest.approx(report["duration"] * 1e9, rel=0.1)
    assert (len(rows) == 1) == ("--cgroup" in call)
    assert "blocked" not in {row["keys"]["state"] for row in rows}  # the guest has tracefs
