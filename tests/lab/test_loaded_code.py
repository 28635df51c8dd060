"""Kernel modules and BPF programs that another process loads during a run."""

import shlex

import pytest

from tests.lab.kernels import fetch_kernel
from tests.lab.script import Sample
from tests.lab.views import create_views, get_only_event, sum_by_key
from tests.workloads import Workloads

FIFO_DIRECTORY = "/tmp/loaded-code"  # the 9p scratch directory does not support FIFOs


def find_symbol(guest, pattern):
    address, _, name, *_ = guest.run(f"grep -m1 '{pattern}' /proc/kallsyms", check=True).stdout.split()
    return int(address, 16), name


def build_wait_command(pid, count):
    """Return a shell command that waits until process `pid` has read `count` more bytes."""
    bytes_read = f"$(sed -n 's/^rchar: //p' /proc/{pid}/io)"
    return f"goal=$(({bytes_read} + {count})); echo >go; until [ {bytes_read} -gt $goal ]; do sleep 0.3; done"


def test_code_loaded_after_kallsyms_read_is_symbolized(guest):
    views = create_views(guest, "raw")  # symbolization is the same on both engines
    directory = guest.create_directory()
    loader = Workloads(directory).build("loader", "loaded_filter.c")
    [module] = fetch_kernel(guest.series).root.glob("lib/modules/*/kernel/**/virtio_balloon.ko*")
    core_address, _ = find_symbol(guest, " T vfs_read$")
    first_command = shlex.join(guest.emit_command([Sample(core_address)] * 3))
    guest.run(f"mkdir {FIFO_DIRECTORY} && cd {FIFO_DIRECTORY} && mkfifo go", check=True)
    script = f"echo sampling-started; read _ <{FIFO_DIRECTORY}/go; {first_command}; read _ <{FIFO_DIRECTORY}/go; . {directory}/then"
    arguments = views.build_arguments("profile -e cycles --by dso,symbol --format json")
    with guest.start_tool(*arguments, "--", "sh", "-c", script) as tool:
        tool.wait_for_output("sampling-started")
        guest.run(f"cd {FIFO_DIRECTORY}; {build_wait_command(tool.pid, 2_000_000)}", check=True)
        guest.run(["insmod", module], check=True)
        try:
            with guest.start([loader]) as loader_process:
                loader_process.wait_for_output("loaded")
                module_address, _ = find_symbol(guest, " t virtballoon_probe")
                program_address, program = find_symbol(guest, "_late_filter")
                samples = [Sample(module_address + 8)] * 5 + [Sample(program_address + 100)] * 7
                (directory / "then").write_text(shlex.join(guest.emit_command(samples)))
                guest.run(f"echo >{FIFO_DIRECTORY}/go", check=True)
                event = get_only_event(views.parse_report(tool.wait().stdout))
        finally:
            guest.run("rmmod virtio_balloon")

    assert sum_by_key(event) == {
        ("[kernel.kallsyms]", "vfs_read"): 3,
        ("[virtio_balloon]", "virtballoon_probe"): 5,
        ("[bpf]", program): 7,
    }


@pytest.mark.full
def test_cached_symbols_follow_module_reloads_and_kptr_restrict(guest):
    views = create_views(guest, "raw")
    [module] = fetch_kernel(guest.series).root.glob("lib/modules/*/kernel/**/virtio_balloon.ko*")
    core_address, _ = find_symbol(guest, " T vfs_read$")
    arguments = views.build_arguments("profile -e cycles --by dso,symbol --format json")

    def profile_addresses(*addresses):
        with guest.start_tool(*arguments, "--", *guest.emit_command(list(map(Sample, addresses)))) as tool:
            return sum_by_key(get_only_event(views.parse_report(tool.wait().stdout)))

    for _ in range(2):
        guest.run(["insmod", module], check=True)
        try:
            module_address, _ = find_symbol(guest, " t virtballoon_probe")
            for _ in ("fills the cache", "reads it"):
                assert profile_addresses(core_address, module_address + 8) == {
                    ("[kernel.kallsyms]", "vfs_read"): 1,
                    ("[virtio_balloon]", "virtballoon_probe"): 1,
                }
        finally:
            guest.run("rmmod virtio_balloon")
    guest.run("ls $XDG_CACHE_HOME/bpftrace-perf/module-symbol-table-*", check=True)

    setting_path = "/proc/sys/kernel/kptr_restrict"
    previous_setting = guest.run(f"cat {setting_path}; echo 2 >{setting_path}", check=True).stdout.strip()
    try:
        assert ("[kernel.kallsyms]", "vfs_read") not in profile_addresses(core_address)
    finally:
        guest.run(f"echo {previous_setting} >{setting_path}", check=True)
