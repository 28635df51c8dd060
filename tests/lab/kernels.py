"""Debian's kernels, unpacked into the cache, and the lab's module built for each."""

import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.lab.cache import build_cached, hash_files, run_command

# What follows linux-image- and linux-headers- in the names of each series' meta packages.
SERIES = {"6.1": "amd64", "6.12": "6.12-amd64"}

MODULE_SOURCE = Path(__file__).parent / "module"

# The drivers that reach the host's files and the command port, and what they depend on.
BOOT_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p")
_RETAINED_MODULE_PREFIXES = ("virtio", "9p", "netfs", "fscache")


@dataclass(frozen=True)
class Kernel:
    root: Path
    release: str

    @property
    def image(self) -> Path:
        return self.root / f"boot/vmlinuz-{self.release}"

    @property
    def headers(self) -> Path:
        return self.root / f"usr/src/linux-headers-{self.release}"

    def list_boot_modules(self) -> list[Path]:
        """Return the paths of BOOT_MODULES and their dependencies, in load order."""
        plan = run_command(
            "modprobe", "-d", self.root, "-S", self.release, "--show-depends", "-a", *BOOT_MODULES
        )
        return [Path(path) for path in dict.fromkeys(re.findall(r"^insmod (.*\.ko\S*)", plan, re.MULTILINE))]


def fetch_kernel(series: str) -> Kernel:
    return _find_kernel(build_cached(f"linux-{series}", lambda root: _unpack_kernel(SERIES[series], root)))


def build_module(kernel: Kernel, source_directory: Path = MODULE_SOURCE) -> Path:
    """Return the one module that the Kbuild file in `source_directory` defines."""

    def build(directory: Path) -> None:
        shutil.copytree(source_directory, directory, dirs_exist_ok=True)
        # BTF for the module would need pahole, and nothing reads it.
        run_command(
            "make", "-j3", "-C", kernel.headers, f"M={directory}", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"
        )

    [module] = build_cached(f"module-{kernel.release}-{hash_files(source_directory.iterdir())}", build).glob(
        "*.ko"
    )
    return module


def _find_kernel(root: Path) -> Kernel:
    [image] = root.glob("boot/vmlinuz-*")
    return Kernel(root, image.name.removeprefix("vmlinuz-"))


def _unpack_kernel(flavour: str, root: Path) -> None:
    with tempfile.TemporaryDirectory(dir=root) as downloads:
        for package in _download(flavour, Path(downloads)):
            run_command("dpkg", "-x", package, root)
    kernel = _find_kernel(root)

    # The other 4,000 modules would only slow depmod down.
    for module in list(root.glob("lib/modules/*/kernel/**/*.ko*")):
        if not module.name.startswith(_RETAINED_MODULE_PREFIXES):
            module.unlink()
    run_command("depmod", "-b", root, kernel.release)

    makefile = kernel.headers / "Makefile"
    makefile.write_text(makefile.read_text().replace("/usr/src/", f"{root}/usr/src/"))


def _download(flavour: str, directory: Path) -> list[Path]:
    # Private package lists need no root, and never name a kernel that the mirror has since dropped.
    (directory / "lists/partial").mkdir(parents=True)
    apt_options = ("-o", f"Dir::State::Lists={directory}/lists", "-o", f"Dir::Cache={directory}")
    run_command("apt-get", *apt_options, "update")

    def find_dependencies(package: str, pattern: str) -> list[str]:
        return re.findall(
            rf"Depends: ({pattern})$", run_command("apt-cache", *apt_options, "depends", package), re.M
        )

    [image] = find_dependencies(f"linux-image-{flavour}", r"linux-image-\S+")
    [headers] = find_dependencies(f"linux-headers-{flavour}", r"linux-headers-\S+")
    shared_parts = find_dependencies(headers, r"linux-headers-\S+-common|linux-kbuild-\S+")
    run_command("apt-get", *apt_options, "download", image, headers, *shared_parts, cwd=directory)
    return list(directory.glob("*.deb"))
