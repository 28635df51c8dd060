"""On a kernel that bpf_probe_read_user can deadlock, no program calls it, and stacks still work."""

import re
import subprocess

import pytest

from tests.target.test_termination import list_bpf_objects
from tests.tool import Tool, read_until, send_input, start_process, wait_for_exit

pytestmark = pytest.mark.usefixtures("needs_root")


def make_tool_with_release(release, directory):
    """Return the command line in a mount namespace in which the kernel reports `release`."""
    (directory / "osrelease").write_text(f"{release}\n")
    script = f'mount --bind {directory}/osrelease /proc/sys/kernel/osrelease && exec "$@"'
    return Tool("bpf").with_wrapper("unshare", "--mount", "sh", "-c", script, "sh")


def list_called_helpers(pid):
    program_ids = [program_id for kind, program_id in list_bpf_objects(pid) if kind == "prog"]
    dump_command = "bpftool", "prog", "dump", "xlated", "id"
    listings = (subprocess.check_output([*dump_command, program_id], text=True) for program_id in program_ids)
    return set(re.findall(r"call (bpf_\w+)", "".join(listings)))


@pytest.mark.parametrize("options", [("-g",), ("--call-graph", "fp")], ids=" ".join)
@pytest.mark.parametrize(("release", "is_affected"), [("6.1.35", True), ("6.1.36", False)])
def test_user_memory_is_read_only_on_fixed_kernels(release, is_affected, options, faults, tmp_path):
    tool = make_tool_with_release(release, tmp_path)
    with start_process(faults, "wait", "ready", "hot", 500, "wait", "done") as target:
        read_until(target.stdout, "ready\n")
        with tool.attached(*options, "-p", target.pid) as process:
            helpers = list_called_helpers(process.pid)
            send_input(target)
            read_until(target.stdout, "done\n")
            report = tool.parse_report(wait_for_exit(process))
    assert ("bpf_probe_read_user" in helpers) is not is_affected
    stacks = report.samples("stack", symbol="touch")
    assert stacks.total() == 500
    assert all("main" in stack for stack in stacks)
    assert any("deadlock Linux 6.1.35" in warning for warning in report["notes"]) is (
        is_affected and "-g" in options
    )


def test_call_graph_dwarf_is_rejected_by_the_bpf_engine_with_the_cause(tmp_path):
    tool = make_tool_with_release("6.3.9", tmp_path)
    result = tool.run("profile", "--call-graph", "dwarf", "--engine", "bpf", "--", "true")
    assert result.returncode == 1
    assert "can deadlock Linux 6.3.9" in result.stderr
