"""Guests of other architectures, which run the product and perf on Linux's own PMU drivers."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.lab.architectures import images
from tests.lab.architectures.images import ARM64, PPC64LE, Architecture
from tests.lab.guest import Environment, Guest, Process, start_machine
from tests.lab.machine import Machine, Platform


class Configuration(NamedTuple):
    architecture: Architecture
    kernel_suite: str
    kernel_flavour: str
    qemu_machine: str
    qemu_cpu: str
    console: str


_PSERIES = ("pseries,x-vof=on", "power10", "hvc0")
# The architected pointer authentication algorithm is slow to emulate.
_VIRT = ("virt,gic-version=3", "max,pauth-impdef=on", "ttyAMA0")
CONFIGURATIONS = {
    # Debian's 6.1 for POWER has no BTF, which the BPF engine needs.
    "power10-6.12": Configuration(PPC64LE, "trixie", "powerpc64le", *_PSERIES),
    "arm64-sid": Configuration(ARM64, "sid", "arm64-16k", *_VIRT),
}
# The host's virtual environment is on the default PATH, and holds x86-64 programs.
_PATH = "/run/wrappers:/usr/sbin:/usr/bin:/run/busybox"
# Writing a ring buffer to 9p fails with EFAULT, so `perf record -o FILE` writes to tmpfs and the file is moved.
_PERF_WRAPPER = """#!/bin/sh
for argument; do
    shift
    if [ "$previous" = -o ]; then output=$argument argument=/tmp/perf.data; fi
    previous=$argument
    set -- "$@" "$argument"
done
/usr/bin/perf "$@" && { [ -z "$output" ] || mv /tmp/perf.data "$output"; }
"""


class EmulatedGuest(Guest):
    def __init__(self, name: str, machine: Machine, scratch: Path) -> None:
        super().__init__(name.partition("-")[2], machine, scratch)
        self.architecture = CONFIGURATIONS[name].architecture
        self.workload = images.build_workload(self.architecture)

    def _start(self, method: str, argv: Sequence[object], env: Environment, input: bytes) -> Process:
        return super()._start(method, argv, {"PATH": _PATH, **(env or {})}, input)


def find_missing_compiler(name: str) -> str | None:
    compiler = f"{CONFIGURATIONS[name].architecture.triple}-gcc"
    return None if shutil.which(compiler) else f"the guest {name} needs the cross compiler {compiler}"


@contextlib.contextmanager
def boot_emulated_guest(name: str, directory: Path) -> Iterator[EmulatedGuest]:
    """The console log and the scratch space go in the empty `directory`."""
    architecture, suite, flavour, qemu_machine, qemu_cpu, console = CONFIGURATIONS[name]
    kernel = images.fetch_kernel(architecture, suite, flavour)
    qemu_command = (images.fetch_qemu(architecture), "-machine", qemu_machine)
    platform = Platform(qemu_command, console, images.fetch_root(architecture), f"/usr/bin/{images.PYTHON}")
    with start_machine(kernel, directory, cpu=qemu_cpu, platform=platform) as (machine, scratch):
        guest = EmulatedGuest(name, machine, scratch)
        # Emulated interrupts are slow, so the kernel would lower perf_event_max_sample_rate.
        guest.write("/proc/sys/kernel/perf_cpu_time_max_percent", "0")
        guest.run("mkdir /run/busybox /run/wrappers && busybox --install -s /run/busybox", check=True)
        guest.run(
            "cat >/run/wrappers/perf && chmod +x /run/wrappers/perf", input=_PERF_WRAPPER.encode(), check=True
        )
        yield guest
