"""Demangles C++ and Rust names without their parameters, as perf does."""

import re
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

from bpftrace_perf.binary import plt

_NUMBER_SUFFIXES = {
    "unsigned int": "u",
    "long": "l",
    "unsigned long": "ul",
    "long long": "ll",
    "unsigned long long": "ull",
}
_TYPED_NUMBER = re.compile(rf"\(({'|'.join(_NUMBER_SUFFIXES)})\)(-?\d+)")
_PLAIN_FUNCTION_NAME = re.compile(
    r"[\w:~]++(?<!:)(?=\()", re.ASCII
)  # no template, lambda or anonymous namespace
_RUST_HASH = re.compile(r"17h[0-9a-f]{16}E")  # ends a name in Rust's legacy mangling


@cache
def _load_demangler(with_parameters: bool) -> Callable[[str], str]:
    if not find_spec("multi_demangle"):  # pyproject.toml requires it only where it has a wheel
        from bpftrace_perf.binary.cxxfilt import CxxFilt

        return CxxFilt(with_parameters).demangle
    import multi_demangle

    options_type = multi_demangle.DemangleOptions
    options = (
        options_type(return_type=False, parameters=True) if with_parameters else options_type.name_only()
    )

    def demangle_name(name: str) -> str:
        demangled: str = multi_demangle.demangle_symbol(name, options)
        if demangled != name or not name.startswith("_Z"):
            return demangled
        from bpftrace_perf.binary.llvm_demangler import demangle_with_llvm

        return demangle_with_llvm(name, with_parameters)

    return demangle_name


def demangle_signature(name: str) -> str:
    """Return the C++ function `name` with its parameters and without a clone suffix; "" for other languages."""
    if not name.startswith("_Z") or _RUST_HASH.search(name):
        return ""
    return _load_demangler(True)(name.partition("@")[0].partition(".")[0])


def demangle_function(name: str) -> tuple[str, str]:
    """Return demangle(name) and demangle_signature(name), with one call of the demangler for a plain name."""
    if (
        not name.startswith("_ZN")
        or "." in name
        or "@" in name
        or ("17h" in name and _RUST_HASH.search(name))
    ):
        return demangle(name), demangle_signature(name)
    signature = _load_demangler(True)(name)
    match = None if signature.endswith(("&", "volatile")) else _PLAIN_FUNCTION_NAME.match(signature)
    if match and "operator" not in (plain_name := match[0]):
        return plain_name, signature
    return demangle(name), signature


def demangle(name: str) -> str:
    if "@" in name:  # a PLT stub, or a symbol version as in memcpy@@GLIBC_2.14
        base_name = name.partition("@")[0]
        return demangle(base_name) + plt.SUFFIX * name.endswith(plt.SUFFIX) if base_name else name
    if not name.startswith(("_Z", "_R")):
        return name
    demangled = _load_demangler(False)(name)
    if "(" in demangled:
        demangled = _TYPED_NUMBER.sub(lambda number: number[2] + _NUMBER_SUFFIXES[number[1]], demangled)
    if ", >" in demangled:
        demangled = re.sub(r"(, )+>", ">", demangled)
    return demangled.removesuffix(" const")
