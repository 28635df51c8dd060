"""Programs in another mount namespace or root directory than the profiler."""

import errno
import os
import shutil
import stat
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest

from bpftrace_perf.kernel import root_directories, syscalls
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.records.sideband import Mmap
from bpftrace_perf.symbols.files.live_files import LiveFiles
from tests.records.reading import read_report
from tests.records.writer import (
    DEFAULT_SAMPLE_TYPE,
    HOSTNAME,
    Event,
    PerfDataWriter,
    SampleBit,
    encode_c_string,
)
from tests.symbols.files import add_build_id, get_debug_file_path, read_build_id, split_debug_file
from tests.tool import Tool, read_until, start_process, wait_for_exit, wait_until
from tests.workloads import ARENA, PAGE, read_symbol_addresses

JIT_CODE_ADDRESS = 0x300000000000  # as in jit.c
IN_ARENA = "--where", f"addr >= {ARENA} and addr < {ARENA + 1000 * PAGE}"
UNSHARE = "unshare", "--mount", "--pid", "--fork", "sh", "-c"
STEPS = "map define 0 compiled wait native 300 run 0 200"
# Each script mounts image/ at root/ and enters it, in a mount namespace that ends with the program.
ENTRY_SCRIPTS = {
    "chroot": "mount --bind image root && exec chroot root",
    "overlay": "mount -t tmpfs none layers && mkdir layers/upper layers/work && "
    "mount -t overlay none -o lowerdir=image,upperdir=layers/upper,workdir=layers/work root && "
    "cd root && mkdir old && pivot_root . old && exec",
}


@pytest.fixture
def image(tmp_path):
    for directory in ("image/tmp", "image/bin", "root", "layers"):
        (tmp_path / directory).mkdir(parents=True)
    return tmp_path / "image"


@contextmanager
def run_in_container(image, method, steps=STEPS):
    script = f"{ENTRY_SCRIPTS[method]} /bin/app {steps}"
    with start_process(*UNSHARE, script, cwd=image.parent) as target:
        read_until(target.stdout, "ready\n")
        yield target


def profile_target(tool, target):
    with tool.attached(*IN_ARENA, "-p", target.pid) as profiler:
        assert wait_for_exit(target, "\n").returncode == 0
        return tool.parse_report(wait_for_exit(profiler))


@pytest.mark.parametrize(("method", "is_linked"), [("chroot", True), ("overlay", False)])
def test_binary_debug_file_and_perf_map_come_from_the_container(tool, jit, image, method, is_linked):
    split_debug_file(
        jit,
        image / "bin/app",
        image / ("bin/.debug/app.debug" if is_linked else get_debug_file_path(jit)),
        is_linked,
    )
    with run_in_container(image, method) as target:
        assert profile_target(tool, target).samples("symbol") == {"touch": 300, "compiled": 200}


def has_open_file(pid, name):
    with suppress(FileNotFoundError):
        return any(os.readlink(link).endswith(name) for link in Path(f"/proc/{pid}/fd").iterdir())


@pytest.mark.parametrize("method", ENTRY_SCRIPTS)
def test_container_that_exits_during_the_run_is_symbolized(tool, jit, image, method):
    split_debug_file(jit, image / "bin/app", image / "bin/app.debug")
    script = f"{ENTRY_SCRIPTS[method]} /bin/app define 0 compiled map wait native 300 run 0 200 unlink"
    with tool.start_faults(*IN_ARENA, "--", *UNSHARE, script, cwd=image.parent) as profiler:
        wait_until(lambda: has_open_file(profiler.pid, "/perf-1.map"))
        report = tool.parse_report(wait_for_exit(profiler, "\n"))
    assert report.samples("symbol") == {"touch": 300, "compiled": 200}


@pytest.mark.usefixtures("needs_root")
@pytest.mark.parametrize("kind", ["link", "fifo", "device"])
def test_symlinks_and_special_files_in_a_container_are_not_followed(jit, image, kind):
    outside = image.parent / "outside"
    split_debug_file(jit, image / "bin/app", outside / "app.debug")
    with run_in_container(image, "chroot") as target:
        shutil.move(image / "tmp/perf-1.map", outside)
        (image / get_debug_file_path(jit)).parent.mkdir(parents=True)
        for path in (image / "bin/app.debug", image / get_debug_file_path(jit), image / "tmp/perf-1.map"):
            if kind == "link":
                path.symlink_to(outside / ("app.debug" if path.suffix == ".debug" else path.name))
            else:
                os.mknod(
                    path, stat.S_IFIFO if kind == "fifo" else stat.S_IFCHR, os.makedev(1, 5)
                )  # /dev/zero
        if kind == "link":
            shutil.rmtree(image / "tmp")
            (image / "tmp").symlink_to(outside)
        report = profile_target(Tool("raw"), target)
    assert report.event["trust"]["unnamed"] == report.totals["samples"] == 500


@pytest.mark.usefixtures("needs_root")
def test_recording_of_a_running_container_is_symbolized(jit, image, monkeypatch):
    monkeypatch.setenv("HOME", str(image.parent))
    split_debug_file(jit, image / "bin/app", image / get_debug_file_path(jit))
    with run_in_container(image, "overlay") as target:
        [pid] = map(int, Path(f"/proc/{target.pid}/task/{target.pid}/children").read_text().split())
        maps = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "r-xp" in line]
        [(start, offset)] = [
            (int(fields[0].split("-")[0], 16), int(fields[2], 16))
            for fields in maps
            if fields[-1] == "/bin/app"
        ]
        writer = PerfDataWriter("<")
        writer.features[HOSTNAME] = writer.text(os.uname().nodename)
        add_build_id(writer, "/bin/app", read_build_id(jit))
        records = [
            writer.mmap("/bin/app", start, 1 << 20, offset, pid),
            writer.mmap("//anon", JIT_CODE_ADDRESS, pid=pid),
        ]
        ips = JIT_CODE_ADDRESS, start - offset + read_symbol_addresses(jit)["touch"]
        records += [writer.sample(ip=ip, pid=pid) for ip in ips]
        (image.parent / "perf.data").write_bytes(writer.file(b"".join(records)))
        assert read_report(image.parent / "perf.data", "symbol").samples("symbol") == {
            "touch": 1,
            "compiled": 1,
        }


@pytest.mark.parametrize("is_same_device", [True, False])
def test_file_of_an_exited_process_must_match_device_and_inode(faults, is_same_device):
    with NamedTemporaryFile(dir="/dev/shm") as file, closing(LiveFiles()) as files:
        shutil.copy(faults, file.name)
        status = os.stat(file.name)
        device = (os.major(status.st_dev) << 32 | os.minor(status.st_dev)) + (not is_same_device)
        binary = files.resolve_mapping(
            Mmap(0, 2**22 + 1, Region(0, PAGE, 0, device, status.st_ino, file.name))
        )
        assert bool(binary.load_elf().build_id) == is_same_device


@pytest.mark.parametrize("has_openat2", [True, False])
def test_paths_cannot_escape_the_root_directory(tmp_path, monkeypatch, has_openat2):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "no openat2")

    if not has_openat2:
        monkeypatch.setattr(syscalls, "syscall", raise_enosys)
    (tmp_path / "root/bin").mkdir(parents=True)
    (tmp_path / "root/bin/inside").write_text("inside")
    (tmp_path / "outside").write_text("outside")
    (tmp_path / "root/up").symlink_to("..")
    (tmp_path / "root/out").symlink_to(tmp_path / "outside")
    (tmp_path / "root/loop").symlink_to("loop")
    root = root_directories.RootDirectory(tmp_path / "root")
    with root.open("/bin/inside") as file:
        assert file.read() == b"inside"
    for path in ("/../outside", "/up/outside", "/out", "/loop", "/bin"):
        with pytest.raises(OSError):
            root.open(path)


def test_procfs_files_are_rejected_as_not_regular():
    with pytest.raises(OSError, match="not a regular file"):
        root_directories.open_regular("/proc/self/status")


def test_container_and_unit_keys(tmp_path):
    cgroups = {
        f"/system.slice/docker-{'0123456789ab':f<64}.scope": (
            "0123456789ab",
            f"docker-{'0123456789ab':f<64}.scope",
        ),
        "/lxc.payload.web/init.scope": ("web", "init.scope"),
        "/system.slice/ssh.service": ("[none]", "ssh.service"),
        "/": ("[none]", "[none]"),
    }
    writer = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.CGROUP))
    records = [
        writer._encode_with_sample_id(19, writer.words(cgroup_id) + encode_c_string(path), 1)
        for cgroup_id, path in enumerate(cgroups, 1)
    ]
    records += [writer.sample(cgroup=cgroup_id) for cgroup_id in range(1, len(cgroups) + 2)]
    (tmp_path / "perf.data").write_bytes(writer.file(b"".join(records)))
    counts = read_report(tmp_path / "perf.data", "container,unit").samples("container", "unit")
    assert counts == dict.fromkeys([*cgroups.values(), (None, None)], 1)
    filtered_report = read_report(tmp_path / "perf.data", "cgroup", "--where", "container == web")
    assert filtered_report.samples("cgroup") == {"/lxc.payload.web/init.scope": 1}
