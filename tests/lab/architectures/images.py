"""Builds what a guest of another architecture boots: QEMU, a kernel and a root file system."""

import compileall
import re
import shutil
import sys
import tomllib
import zlib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from tests.lab.cache import build_cached, hash_files, run_command
from tests.lab.debian_packages import (
    HOST_LIBRARY_DIRECTORY,
    PackagesUnavailableError,
    PrivateApt,
    open_apt,
    write_wrapper,
)
from tests.lab.kernels import Kernel
from tests.lab.machine import CHECKOUT
from tests.workloads.go import GO

PYTHON = "python3.15"
WORKLOAD_SOURCE = Path(__file__).with_name("workload.c")
STACK_WORKLOAD_SOURCE = Path(__file__).with_name("stack_workload.c")

_QEMU_SUITE = "trixie"  # QEMU emulates BHRB from 9.1 on
_ROOT_SUITE = "sid"  # for Python 3.15 and the newest perf
_ROOT_PACKAGES = (PYTHON, "python3-bpfcc", "linux-perf", "busybox-static", "dash", "coreutils", "grep", "sed")
# PyPI has no ppc64le wheels of these dependencies, so both guests use Debian's builds.
_DEBIAN_DEPENDENCIES = {"numpy": "python3-numpy", "msgspec": "python3-msgspec"}
_SITE_PACKAGES = "usr/local/lib/python3.15/dist-packages"
_BOOT_MODULE_PREFIXES = ("virtio", "9p", "netfs", "fscache")


@dataclass(frozen=True)
class Architecture:
    machine: str  # as `uname -m` prints it
    debian_name: str
    triple: str
    qemu_program: str
    compiler_flags: tuple[str, ...] = ()


PPC64LE = Architecture("ppc64le", "ppc64el", "powerpc64le-linux-gnu", "qemu-system-ppc64")
# -mbranch-protection signs return addresses, as Debian's own arm64 packages do.
ARM64 = Architecture(
    "aarch64", "arm64", "aarch64-linux-gnu", "qemu-system-aarch64", ("-mbranch-protection=standard",)
)


def fetch_qemu(architecture: Architecture) -> Path:
    def build(root: Path) -> None:
        with open_apt(_QEMU_SUITE) as apt:
            apt.unpack(root, "qemu-system-ppc", "qemu-system-arm", with_dependencies=True)
        for program in (PPC64LE.qemu_program, ARM64.qemu_program):
            write_wrapper(
                root / program,
                root,
                f"usr/bin/{program}",
                arguments=("-L", root / "usr/share/qemu"),
                environment={"QEMU_MODULE_DIR": root / HOST_LIBRARY_DIRECTORY / "qemu"},
            )

    return build_cached(f"qemu-{_QEMU_SUITE}", build) / architecture.qemu_program


def fetch_root(architecture: Architecture) -> Path:
    """Return a directory whose usr and etc hold Python, the product's dependencies, bcc and perf."""
    packages, requirements = (*_ROOT_PACKAGES, *_DEBIAN_DEPENDENCIES.values()), _list_wheels(architecture)

    def build(root: Path) -> None:
        with open_apt(_ROOT_SUITE, architecture.debian_name) as apt:
            apt.unpack(root, *packages, with_dependencies=True)
        _configure_root(root, architecture)
        _install_wheels(root / _SITE_PACKAGES, requirements, architecture)
        # Bytecode is independent of the architecture, and the guest mounts the root read-only.
        for directory in (f"usr/lib/{PYTHON}", "usr/lib/python3/dist-packages"):
            compileall.compile_dir(root / directory, quiet=2, stripdir=str(root), prependdir="/")

    checksum = zlib.crc32(repr((packages, requirements)).encode())
    return build_cached(f"root-{_ROOT_SUITE}-{architecture.debian_name}-{checksum:08x}", build)


def fetch_kernel(architecture: Architecture, suite: str, flavour: str) -> Kernel:
    """Return the newest kernel of `suite` whose package name ends in `flavour`."""

    def build(root: Path) -> None:
        with open_apt(suite, architecture.debian_name) as apt:
            package = _unpack_newest_kernel(apt, flavour, root)
        kernel = Kernel(root, package.removeprefix("linux-image-"))
        if not (root / "lib").exists():
            (root / "lib").symlink_to("usr/lib")
        for module in list(root.glob("lib/modules/*/kernel/**/*.ko*")):
            if not module.name.startswith(_BOOT_MODULE_PREFIXES):
                module.unlink()
        run_command("depmod", "-b", root, kernel.release)
        kernel.image.parent.mkdir(exist_ok=True)
        next(path for path in root.rglob("vmlinu[xz]*") if not path.is_symlink()).rename(kernel.image)

    root = build_cached(f"linux-{suite}-{flavour}", build)
    [modules] = root.glob("lib/modules/*")
    return Kernel(root, modules.name)


def fetch_xz(architecture: Architecture) -> Path:
    """Return Debian's xz. The root has its library, which Python needs too."""

    def build(root: Path) -> None:
        with open_apt(_ROOT_SUITE, architecture.debian_name) as apt:
            apt.unpack(root, "xz-utils")

    return build_cached(f"xz-{_ROOT_SUITE}-{architecture.debian_name}", build) / "usr/bin/xz"


def build_workload(
    architecture: Architecture, frame_flag: str = "-fno-omit-frame-pointer", source: Path = WORKLOAD_SOURCE
) -> Path:
    flags = ("-O1", "-g", "-Wall", frame_flag, "-fPIE", "-pie", "-Wl,--build-id")
    command = (f"{architecture.triple}-gcc", *flags, *architecture.compiler_flags, source)
    directory = build_cached(
        f"workload-{architecture.debian_name}{frame_flag}-{hash_files([source])}",
        lambda directory: run_command(*command, "-o", directory / "workload"),
    )
    return directory / "workload"


def build_go_workload(architecture: Architecture, go_command: str = GO) -> Path:
    """Return a stripped program."""
    source = WORKLOAD_SOURCE.with_name("go_workload")
    go_architecture = {"aarch64": "arm64"}.get(architecture.machine, architecture.machine)
    version = run_command(go_command, "env", "GOVERSION").strip()
    command = ("env", f"GOARCH={go_architecture}", "CGO_ENABLED=0", go_command, "build", "-buildvcs=false")
    directory = build_cached(
        f"workload-{architecture.debian_name}-{version}-{hash_files([source / 'main.go'])}",
        lambda directory: run_command(*command, "-ldflags=-s -w", "-o", directory / "workload", cwd=source),
    )
    return directory / "workload"


def _unpack_newest_kernel(apt: PrivateApt, flavour: str, root: Path) -> str:
    """Return the package's name. A mirror's index can list a kernel that its pool does not have yet."""
    packages = apt.find_packages("linux-image-", rf"[\d.]+(-\d+|\+deb\d+)-{flavour}")
    packages.sort(key=lambda package: [int(number) for number in re.findall(r"\d+", package)], reverse=True)
    errors = []
    for package in packages[:2]:
        # Newer suites split the image package into linux-binary-RELEASE and linux-modules-RELEASE.
        parts = apt.find_dependencies(package, r"linux-(base|binary|modules)-\d.*")
        try:
            apt.unpack(root, package, *parts)
            return package
        except PackagesUnavailableError as error:
            errors.append(error)
    raise PackagesUnavailableError(f"no kernel of flavour {flavour} can be downloaded: {errors}")


def _configure_root(root: Path, architecture: Architecture) -> None:
    """Create what the packages' maintainer scripts and an installation of the product would have."""
    libraries = root / "usr/lib" / architecture.triple
    for library in ("blas/libblas.so.3", "lapack/liblapack.so.3"):
        (libraries / Path(library).name).symlink_to(library)
    (root / "usr/bin/python3").unlink()
    (root / "usr/bin/python3").symlink_to(PYTHON)
    (root / "etc/passwd").write_text("root:x:0:0:root:/run/home:/bin/sh\n")
    shutil.rmtree(root / "usr/share/doc")


def _list_wheels(architecture: Architecture) -> list[str]:
    """Return the requirements of the product's dependencies that come from PyPI."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    # pip evaluates environment markers for the host, whatever --platform says.
    return [
        f"{requirement.name}{requirement.specifier}"
        for requirement in map(Requirement, project["dependencies"])
        if requirement.name not in _DEBIAN_DEPENDENCIES
        and (
            not requirement.marker or requirement.marker.evaluate({"platform_machine": architecture.machine})
        )
    ]


def _install_wheels(directory: Path, requirements: list[str], architecture: Architecture) -> None:
    options = (
        "--target",
        directory,
        "--only-binary=:all:",
        f"--platform=manylinux2014_{architecture.machine}",
        f"--platform=manylinux_2_28_{architecture.machine}",
    )
    run_command(sys.executable, "-m", "pip", "install", *options, *requirements)
