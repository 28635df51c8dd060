"""A guest with the scripted PMU, which delivers whatever sample values a test supplies."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tests.lab.cache import build_cached, hash_files, run_command
from tests.lab.guest import Guest, start_machine
from tests.lab.kernels import build_module, fetch_kernel
from tests.lab.machine import LAB, Machine
from tests.lab.script import Sample, write_script

_UNLOAD = "until rmmod lab_pmu; do sleep 0.2; done"
_PARAMETERS = "/sys/module/lab_pmu/parameters"


class ScriptedGuest(Guest):
    def __init__(self, series: str, machine: Machine, scratch: Path, module: Path) -> None:
        super().__init__(series, machine, scratch)
        self.emitter = _build_emitter()
        self._module = module

    def emit_command(self, samples: Iterable[Sample], *options: object) -> list[str]:
        """The command line of an emitter that plays `samples`."""
        script = write_script(self.create_directory() / "script", samples)
        return [str(argument) for argument in (self.emitter, script, *options)]

    def last_attr(self) -> dict[str, int]:
        """Members of the perf_event_attr that the PMU accepted last."""
        lines = self.read(f"{_PARAMETERS}/last_attr").splitlines()
        return {name: int(value) for name, value in map(str.split, lines)}

    @contextlib.contextmanager
    def override_pmu_name(self, name: str) -> Iterator[None]:
        previous_name = self.read(f"{_PARAMETERS}/pmu_name").strip()
        self.write(f"{_PARAMETERS}/pmu_name", name)
        try:
            yield
        finally:
            self.write(f"{_PARAMETERS}/pmu_name", previous_name)

    @contextlib.contextmanager
    def without_pmu(self) -> Iterator[None]:
        """Unload the PMU. Every profiled process must exit first: on 6.1 a task keeps a pointer to the PMU."""
        # Events that have just been closed may hold the module a little longer.
        self.run(_UNLOAD, timeout=20)
        try:
            yield
        finally:
            self.load_pmu()

    @contextlib.contextmanager
    def limit_counters(self, count: int) -> Iterator[None]:
        """Make the kernel multiplex events that outnumber `count`."""
        previous_count = self.read(f"{_PARAMETERS}/counters")
        self.write(f"{_PARAMETERS}/counters", str(count))
        try:
            yield
        finally:
            self.write(f"{_PARAMETERS}/counters", previous_count)

    def set_event_rates(self, rates: Mapping[int, int]) -> None:
        """Make each config count at its rate, in events per microsecond, while it is scheduled."""
        pairs = ",".join(f"{config},{rate}" for config, rate in rates.items())
        self.write(f"{_PARAMETERS}/rates", pairs or "0,0")

    def load_pmu(self) -> None:
        self.run(["insmod", self._module], check=True)


@contextlib.contextmanager
def boot_scripted_guest(series: str, directory: Path) -> Iterator[ScriptedGuest]:
    """The console log and the scratch space go in the empty `directory`."""
    kernel = fetch_kernel(series)
    module = build_module(kernel)
    with start_machine(kernel, directory) as (machine, scratch):
        guest = ScriptedGuest(series, machine, scratch, module)
        guest.load_pmu()
        yield guest


def _build_emitter() -> Path:
    source = LAB / "emitter.c"
    flags = ("-O0", "-g", "-Wall", "-fno-omit-frame-pointer", "-fPIE", "-pie", "-Wl,--build-id")
    directory = build_cached(
        f"emitter-{hash_files([source])}",
        lambda directory: run_command("gcc", *flags, source, "-o", directory / "emitter"),
    )
    return directory / "emitter"
