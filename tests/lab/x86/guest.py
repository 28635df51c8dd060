"""A guest whose PMU drivers are Linux's own."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tests.lab.guest import Guest, start_machine
from tests.lab.kernels import fetch_kernel
from tests.lab.machine import Machine
from tests.lab.x86.build import build_modules, build_program
from tests.lab.x86.cpus import CPUS, format_qemu_cpu
from tests.lab.x86.operations import Operation, format_script
from tests.lab.x86.scripts import IBS_ACCESSES, PEBS_ACCESSES, PERIODIC_LOAD

_PERIODIC_INTERVAL = "/sys/module/pmu_model/parameters/interval_us"


class X86Guest(Guest):
    def __init__(self, cpu_name: str, series: str, machine: Machine, scratch: Path) -> None:
        super().__init__(series, machine, scratch)
        self.cpu_name = cpu_name
        self.is_amd = CPUS[cpu_name].is_amd
        self.memory_accesses = IBS_ACCESSES if self.is_amd else PEBS_ACCESSES
        self.workload = build_program("workload")

    def emit_command(self, operations: Iterable[Operation], *options: object) -> list[str]:
        """Return the command line of a workload that retires `operations`."""
        script = self.create_directory() / "script"
        script.write_text(format_script(operations))
        return [str(word) for word in (self.workload, script, *options)]

    def reset_drivers(self) -> None:
        """Restore the drivers' state at boot, so that the next program is the first perf user.

        Fails if a hardware event is open.
        """
        self.write("/sys/module/x86_drivers/parameters/reset", "1")

    @contextlib.contextmanager
    def sample_periodically(self, interval_us: int = 8000) -> Iterator[None]:
        """Retire PERIODIC_LOAD in whatever runs on each CPU, once per `interval_us`."""
        self.run(self.emit_command(replace(PERIODIC_LOAD, cpu=cpu) for cpu in (0, 1)), check=True)
        self.write(_PERIODIC_INTERVAL, str(interval_us))
        try:
            yield
        finally:
            self.write(_PERIODIC_INTERVAL, "0")


@contextlib.contextmanager
def boot_x86_guest(cpu_name: str, series: str, directory: Path) -> Iterator[X86Guest]:
    """The console log and the scratch space go in the empty `directory`."""
    kernel = fetch_kernel(series)
    modules, loader = build_modules(series, kernel), build_program("load_module")
    with start_machine(kernel, directory, cpu=format_qemu_cpu(cpu_name)) as (machine, scratch):
        guest = X86Guest(cpu_name, series, machine, scratch)
        # On a loaded host, ticks arrive so late that a burst of samples would be throttled.
        guest.write("/proc/sys/kernel/perf_event_max_sample_rate", "10000000")
        # Emulated NMI handlers are slow, so the kernel would lower perf_event_max_sample_rate.
        guest.write("/proc/sys/kernel/perf_cpu_time_max_percent", "0")
        for module in modules:
            guest.run([loader, module], check=True)
        yield guest
