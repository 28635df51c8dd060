"""The QEMU process: booting it on the host's own root, and exchanging messages with its server."""

import json
import lzma
import os
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.lab.cache import CACHE
from tests.lab.kernels import Kernel

LAB = Path(__file__).resolve().parent
CHECKOUT = LAB.parents[1]
SHARED = (CHECKOUT.parent / "shared").resolve()

# Each program that the lab runs, and the Debian package that has it.
_PROGRAMS = {
    "apt-get": "apt",
    "busybox": "busybox-static",
    "gcc": "gcc",
    "gcc-12": "gcc-12",
    "kmod": "kmod",
    "make": "make",
    "perf": "linux-perf",
    "qemu-system-x86_64": "qemu-system-x86",
    "setpriv": "util-linux",
}

# The oldest instruction set that numpy accepts is the quickest to emulate. The model number is
# Granite Rapids', so that /proc/cpuinfo agrees with the PMU's default name.
_CPU = "Nehalem,model=173"

_KERNEL_ARGUMENTS = (
    "loglevel=5 panic=-1 oops=panic "  # a crash ends QEMU at once
    "tsc=reliable no_timer_check nowatchdog "  # or a loaded host makes the kernel mark the TSC unstable
    "mitigations=off cryptomgr.notests init_on_alloc=0"  # slow to emulate
)


@dataclass(frozen=True)
class Platform:
    """The emulated architecture. By default it is the host's, and runs the host's own programs."""

    qemu_command: tuple[str | Path, ...] = ("qemu-system-x86_64",)
    console: str = "ttyS0"
    root: Path | None = None  # a directory whose usr and etc replace the host's root
    python: str = sys.executable


class GuestDiedError(Exception):
    pass


def get_unavailable_reason() -> str | None:
    if os.uname().machine != "x86_64":
        return f"the lab needs an x86-64 host, not {os.uname().machine}"
    missing = [package for program, package in _PROGRAMS.items() if not shutil.which(program)]
    return f"the lab needs these Debian packages: {' '.join(missing)}" if missing else None


class Machine:
    def __init__(
        self, kernel: Kernel, directory: Path, scratch: Path, cpu: str = _CPU, platform: Platform = Platform()
    ) -> None:
        self._console = directory / "console.log"
        self._stop_reason: str | None = None
        self._socket, port = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        initramfs = _build_initramfs(kernel, directory, scratch, platform)
        command = _build_qemu_command(kernel, initramfs, scratch, port.fileno(), cpu, platform)
        with port, self._console.open("wb") as console:
            self._qemu = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[port.fileno()],
            )

    def call(self, method: str, *, timeout: float = 120, **arguments):
        """Call a method of server.Server. A guest that is silent for `timeout` seconds is stopped."""
        return self._exchange(json.dumps([method, arguments]).encode() + b"\n", timeout)

    def wait_for_boot(self) -> None:
        self._exchange(b"", timeout=600)

    @property
    def is_alive(self) -> bool:
        return self._stop_reason is None

    def read_console(self) -> str:
        return self._console.read_text(errors="replace")

    def stop(self, cause: str = "was stopped") -> None:
        self._stop_reason = self._stop_reason or cause
        self._qemu.kill()
        self._qemu.wait()
        self._replies.close()
        self._socket.close()

    def _exchange(self, request: bytes, timeout: float):
        if self.is_alive:
            try:
                self._socket.settimeout(timeout)
                self._socket.sendall(request)
                line = self._replies.readline()
            except TimeoutError:
                self.stop(f"did not respond within {timeout} s")
            except ConnectionError:
                self.stop("died")
            except BaseException:
                # Otherwise the next request would read this request's reply.
                self.stop("was interrupted in mid-request")
                raise
            else:
                if line:
                    return _unwrap_reply(json.loads(line))
                self.stop("died")
        tail = "\n".join(self.read_console().splitlines()[-60:])
        raise GuestDiedError(f"the guest {self._stop_reason}. Its console ends:\n{tail}")


def _unwrap_reply(reply: dict):
    if "error" in reply:
        raise RuntimeError(f"in the guest:\n{reply['error']}")
    return reply["result"]


def _build_qemu_command(
    kernel: Kernel, initramfs: Path, scratch: Path, port: int, cpu: str, platform: Platform
) -> list[str]:
    share = "local,security_model=none,multidevs=remap"
    options = {
        # With a thread per CPU, QEMU can run a stale breakpoint while the kernel patches its own code,
        # which it does whenever the first perf event opens or the last one closes.
        "-accel": ["tcg,thread=single"],
        "-cpu": [cpu],
        "-smp": ["2"],
        "-m": ["2G"],
        "-display": ["none"],
        "-serial": ["stdio"],
        "-kernel": [kernel.image],
        "-initrd": [initramfs],
        "-append": [f"console={platform.console} {_KERNEL_ARGUMENTS}"],
        "-virtfs": [
            f"{share},mount_tag=root,path=/,readonly=on",
            f"{share},mount_tag=scratch,path={scratch}",
        ],
        "-chardev": [f"socket,id=commands,fd={port}"],
        "-device": ["virtio-serial-pci,max_ports=2", "virtserialport,chardev=commands"],
    }
    # -nodefaults leaves out the network card, among others.
    command = [*map(str, platform.qemu_command), "-nodefaults", "-no-reboot"]
    return command + [
        str(argument) for name, values in options.items() for value in values for argument in (name, value)
    ]


def _build_initramfs(kernel: Kernel, directory: Path, scratch: Path, platform: Platform) -> Path:
    tree = directory / "initramfs"
    (tree / "bin").mkdir(parents=True)
    (tree / "modules").mkdir()
    shutil.copy(platform.root / "usr/bin/busybox" if platform.root else shutil.which("busybox"), tree / "bin")
    shutil.copyfile(LAB / "init.sh", tree / "init")
    (tree / "init").chmod(0o755)

    for index, module in enumerate(kernel.list_boot_modules()):
        code = lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()
        (tree / f"modules/{index:02}.ko").write_bytes(code)

    visible = [CHECKOUT, SHARED, CACHE, Path(sys.prefix), Path(sys.base_prefix)]
    settings = {
        "root": str(platform.root or ""),
        "scratch": str(scratch),
        "visible": shlex.join(sorted(str(path.resolve()) for path in visible if path.exists())),
        "server": shlex.join([platform.python, "-I", str(LAB / "server.py")]),
    }
    (tree / "settings").write_text(
        "".join(f"{name}={shlex.quote(text)}\n" for name, text in settings.items())
    )

    archive = directory / "initramfs.cpio"
    names = "\n".join(sorted(str(path.relative_to(tree)) for path in tree.rglob("*")))
    packed = subprocess.run(
        ["busybox", "cpio", "-o", "-H", "newc"],
        input=names.encode(),
        cwd=tree,
        capture_output=True,
        check=True,
    )
    archive.write_bytes(packed.stdout)
    return archive
