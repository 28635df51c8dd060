"""Shortens start-up, most of which is imports: they are made lazy (PEP 810), and run without garbage collection."""

import gc
import sys

from bpftrace_perf.util.imports import EAGER_IMPORTERS, LAZY_MODULES, PACKAGE, enable_lazy_package_imports

_IMPORTER_PACKAGES = sys.stdlib_module_names | {PACKAGE, "capstone", "click", "numpy", "rich"}
# These import every submodule of theirs, as does all of prometheus_client.
_LAZY_IMPORTERS = ("concurrent.futures", "msgspec", "numpy.lib")
# Parts of libraries that the library imports, and that most runs never use.
_UNUSED_IMPORTS = {
    ("numpy.lib._polynomial_impl", "numpy.linalg"),
    ("numpy.matrixlib.defmatrix", "numpy.linalg"),
}


def _is_lazy_import(importer: str | None, name: str, from_list: tuple[str, ...] | None) -> bool:
    """The result also overrides the `lazy` keyword, which the standard library and cli/ use."""
    if importer is None or importer.startswith(EAGER_IMPORTERS):
        return False
    importer_package, package = importer.partition(".")[0], name.partition(".")[0]
    if importer_package == PACKAGE and package in (PACKAGE, "rich"):
        return name in LAZY_MODULES
    if importer_package == "prometheus_client" or importer in _LAZY_IMPORTERS:
        return True
    if package in sys.stdlib_module_names:  # within one package, an import may have side effects
        return importer_package != package and importer_package in _IMPORTER_PACKAGES
    if importer == "iced_x86":  # 2 MB of constants, one for each instruction encoding
        return from_list == ("Code",)
    if importer == "numpy._core":  # docstrings, and modules that the C extension imports when it needs them
        return "_add_newdocs" in (from_list or ())
    return (importer, name) in _UNUSED_IMPORTS


def _is_lazy_library_import(importer: str | None, name: str, from_list: tuple[str, ...] | None) -> bool:
    """Outside cli/, which uses the `lazy` keyword, the package imports eagerly."""
    if importer and importer.startswith(PACKAGE) and not importer.startswith(f"{PACKAGE}.cli"):
        return False
    return _is_lazy_import(importer, name, from_list)


def enable_lazy_imports(arguments: list[str]) -> None:
    # `top` and `agent` can outlive an upgrade of the package, after which a deferred import would mix two versions.
    sys.set_lazy_imports_filter(_is_lazy_library_import if "top" in arguments[:2] else _is_lazy_import)
    sys.set_lazy_imports("all")
    enable_lazy_package_imports()
    if "agent" in arguments[:2]:
        from bpftrace_perf.cli.agent_imports import prepare_agent_imports

        prepare_agent_imports()


def enable_garbage_collection(threshold: int | None = None) -> None:
    """Call it when most imports are done. Their objects are never garbage, so they are excluded from collections."""
    if not gc.isenabled():
        if threshold:
            gc.set_threshold(threshold)
        gc.freeze()
        gc.enable()
