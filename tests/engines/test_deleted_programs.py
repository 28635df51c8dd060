"""Programs keep their symbols if they run and are deleted while the profiler gets no CPU time."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from bpftrace_perf.engines.reader import PollConfig
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.fanotify import ExecNotifier
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.records.sideband import Mmap
from bpftrace_perf.session.options import ProfileOptions, TargetOptions
from bpftrace_perf.session.request import build_request
from bpftrace_perf.session.session import Session
from bpftrace_perf.symbols.files import executed_files, live_files
from bpftrace_perf.symbols.files.mapped_files import to_mmap_device
from tests.engines.test_exact_counts import suspend_process
from tests.skips import skip_unavailable
from tests.tool import read_until, send_input, wait_for_exit, wait_until

PROGRAM_COUNT, FAULT_COUNT = 10, 2000
# Each line of input runs one program, which is then deleted with its directory.
SCRIPT = f"""
echo ready >&2
while read directory; do "$directory/app" hot {FAULT_COUNT}; rm -r "$directory"; echo deleted >&2; done
"""


def read_mount_id(directory):
    fd = os.open(directory, os.O_PATH)
    try:
        return int(re.search(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_text())[1])
    finally:
        os.close(fd)


@pytest.fixture
def needs_fanotify(needs_root):
    try:
        ExecNotifier().close()
    except OSError as error:
        skip_unavailable(f"fanotify is unavailable: {error.strerror}")


def is_watching_mount(pid, mount_id):
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            if f"fanotify mnt_id:{mount_id:x} " in path.read_text():
                return True
    return False


def make_region(path):
    status = path.stat()
    return Region(0, 0, 0, to_mmap_device(status.st_dev), status.st_ino, str(path))


def run_while_suspended(process, directories):
    suspend_process(process)
    for directory in directories:
        send_input(process, f"{directory}\n")
        read_until(process.stderr, "deleted\n")
    process.send_signal(signal.SIGCONT)


@pytest.mark.usefixtures("needs_fanotify")
@pytest.mark.parametrize("is_first_program_missed", [False, True])
def test_deleted_programs_have_symbols(tool, faults, tmp_path, is_first_program_missed):
    directories = [tmp_path / str(index) for index in range(PROGRAM_COUNT + 1)]
    for directory in directories:
        os.mkdir(directory)
        shutil.copy(faults, directory / "app")
    first_program_command = "" if is_first_program_missed else f"{directories[0]}/app hot 0"
    with tool.start_faults("--", "sh", "-c", first_program_command + SCRIPT) as process:
        read_until(process.stderr, "ready\n")
        if is_first_program_missed:
            run_while_suspended(process, directories[:1])
        wait_until(lambda: is_watching_mount(process.pid, read_mount_id(tmp_path)))
        run_while_suspended(process, directories[1:])
        report = tool.parse_report(wait_for_exit(process))
    assert not any(re.search(r"\bapp\b.*stripped", note) for note in report["notes"])
    extra_count = report.samples("symbol")["touch"] - PROGRAM_COUNT * FAULT_COUNT
    # On a newly installed machine, the shell's own libraries start the watch before the first program.
    assert extra_count in ((0, FAULT_COUNT) if is_first_program_missed else (0,))


@pytest.mark.usefixtures("needs_fanotify")
def test_file_is_held_until_a_later_batch_has_been_processed(faults, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(executed_files, "time", clock)
    program = Path(shutil.copy(faults, tmp_path / "app"))
    region = make_region(program)
    with closing(executed_files.ExecutedFiles(max_fd_count=256)) as files:
        with program.open("rb") as file:
            files.watch_mount(file.fileno())
        subprocess.run([program], check=True)
        program.unlink()
        files.evict_expired()  # reads the event, in a batch that then takes 100 s
        clock.monotonic = lambda: 100
        files.evict_expired()
        with files.open(region) as file:
            assert file.read() == faults.read_bytes()
        files.evict_expired()
        with pytest.raises(FileNotFoundError):
            files.open(region)


def test_deleted_file_is_readable_after_its_copy_was_overwritten(faults, tmp_path, monkeypatch):
    monkeypatch.setattr(live_files, "_COPY_BUFFER_BYTES", 2 * faults.stat().st_size)
    dsos = []
    with closing(live_files.LiveFiles()) as files:
        for index in range(5):
            program = Path(shutil.copy(faults, tmp_path / f"app{index}"))
            mapping_time = machine.get_monotonic_ns() + 10**9  # clearly after the file's mtime
            dsos.append(files.resolve_mapping(Mmap(mapping_time, os.getpid(), make_region(program))))
            program.unlink()
        assert [(bool(dso.load_mapped_elf().code_segments), dso.load_error) for dso in dsos] == [
            (True, "")
        ] * 5


@pytest.mark.usefixtures("needs_fanotify")
def test_idle_run_releases_the_program_of_another_process(faults, tmp_path):
    def is_open(path):
        return any(os.path.realpath(link) == str(path) for link in Path("/proc/self/fd").iterdir())

    own_program, other_program = (shutil.copy(faults, tmp_path / name) for name in ("own", "other"))
    target = TargetOptions(("sh", "-c", f"{own_program} sleep 500; exec sleep 100"), duration="30")
    request = build_request(ProfileOptions("profile", target, events=("page-faults",), engine="raw"))
    poll_config = PollConfig(max_drain_interval_ns=10**8, get_idle_drain_interval_ns=lambda: 10**12)
    states = []  # whether `other_program` is open, after each batch since it ran

    def check_batch(_):
        if states or is_watching_mount(os.getpid(), read_mount_id(tmp_path)):
            if not states:
                subprocess.run([other_program], check=True)
            states.append(is_open(other_program))
            if any(states) and not states[-1]:
                run.stop()

    with Session(request).create_run() as run:
        [result] = run.iter_results(on_progress=check_batch, poll_config=poll_config)
    assert any(states) and not states[-1] and result.partial
