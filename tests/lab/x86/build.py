"""Builds the drivers, the register model and the guest programs into the lab's cache."""

import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.lab.cache import build_cached, hash_files, run_command
from tests.lab.debian_packages import PackagesUnavailableError, open_apt
from tests.lab.kernels import Kernel

SOURCE_DIRECTORY = Path(__file__).parent
MODULE_DIRECTORY = SOURCE_DIRECTORY / "module"
DRIVER_DIRECTORY = "arch/x86/events"


def build_modules(series: str, kernel: Kernel) -> list[Path]:
    """Return the register model and the drivers, in load order."""

    def build(directory: Path) -> None:
        shutil.copytree(MODULE_DIRECTORY, directory, dirs_exist_ok=True)
        shutil.copytree(fetch_driver_source(series, kernel), directory / "events")
        # load_module resolves the unexported symbols that modpost reports as undefined.
        options = ("CONFIG_DEBUG_INFO_BTF_MODULES=", "KBUILD_MODPOST_WARN=1")
        run_command("make", "-j2", "-C", kernel.headers, f"M={directory}", *options, "modules")

    directory = build_cached(f"x86-drivers-{kernel.release}-{hash_files(MODULE_DIRECTORY.iterdir())}", build)
    return [directory / "pmu_model.ko", directory / "x86_drivers.ko"]


def build_program(name: str) -> Path:
    """Compile NAME.c. Without optimisation, every function keeps its symbol and its frame.

    There is no -g, because reading DWARF starts an interpreter, which takes seconds in the guest.
    """
    source = SOURCE_DIRECTORY / f"{name}.c"
    flags = ("-O0", "-Wall", "-rdynamic", "-fno-omit-frame-pointer", "-Wl,--build-id")
    directory = build_cached(
        f"x86-{name}-{hash_files([source, MODULE_DIRECTORY / 'pmu_model.h', Path(__file__)])}",
        lambda directory: run_command("gcc", *flags, source, "-o", directory / name),
    )
    return directory / name


def fetch_driver_source(series: str, kernel: Kernel) -> Path:
    """Return a copy of arch/x86/events from the source package of exactly this kernel."""
    package = f"linux-source-{series}"
    version = re.search(r"Debian (\S+)\"", (kernel.headers / "include/generated/package.h").read_text())[1]

    def download(directory: Path) -> None:
        with open_apt() as apt:
            try:
                [archive] = apt.download(f"{package}={version}")
            except PackagesUnavailableError as error:
                error.add_note(f"If the mirror has replaced version {version}, delete {kernel.root}.")
                raise
            _extract_drivers(archive, package, directory)

    return build_cached(f"x86-source-{version}", download) / package / DRIVER_DIRECTORY


def _extract_drivers(archive: Path, package: str, output_directory: Path) -> None:
    """Stop at the end of DRIVER_DIRECTORY, which saves decompressing nine tenths of the source."""
    with (
        subprocess.Popen(
            ["dpkg-deb", "--fsys-tarfile", archive], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as dpkg,
        tarfile.open(fileobj=dpkg.stdout, mode="r|") as package_files,
    ):
        tarball = next(member for member in package_files if member.name.endswith(f"/{package}.tar.xz"))
        with tarfile.open(fileobj=package_files.extractfile(tarball), mode="r|xz") as source_files:
            for member in source_files:
                if member.name.startswith(f"{package}/{DRIVER_DIRECTORY}/"):
                    source_files.extract(member, output_directory)
                elif (output_directory / package).exists():
                    return
    raise FileNotFoundError(f"{archive.name} contains no {DRIVER_DIRECTORY}")
