"""Demangles with LLVM's demangler the C++20 names that multi-demangle rejects: constraints, modules and
template parameter declarations.

It runs in a subprocess, because it limits neither its recursion nor the length of its output.
"""

import re
import sys
from functools import cache, lru_cache

from bpftrace_perf.binary.cxxfilt import CxxFilt
from bpftrace_perf.util.interpreter import find_interpreter

_FILTER_CODE = """
import resource, sys
sys.path[:] = sys.argv[1:]
from pycxxfilt import demangle
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))
for line in sys.stdin:
    try:
        print(demangle(line.strip()) or line.strip(), flush=True)
    except ValueError:
        print(line.strip(), flush=True)
"""
# Brackets and spaces. An operator's name is one token, so that its brackets and spaces do not count.
_TOKEN = re.compile(
    r'\boperator(?:\(\)|\[\]|<=>|->\*?|<<=?(?![\w(])|>>=?|[<>]=?|"" | (?:new|delete)(?:\[\])?| )'
    r"| (?:[<>]=?|<<|>>|<=>) |->|[][(){}<> ]",
)
_QUALIFIERS = re.compile(r"( const| volatile| restrict| &&?)*")
_get_cxxfilt = cache(CxxFilt)


@cache
def _get_filter() -> CxxFilt:
    return CxxFilt(command=[find_interpreter(), "-IS", "-c", _FILTER_CODE, *sys.path])


def demangle_with_llvm(name: str, with_parameters: bool) -> str:
    """Return `name` demangled without its return type, constraints and clone suffix, or unchanged."""
    texts = _demangle_declaration(name.partition(".")[0])
    return texts[with_parameters] if texts else _get_cxxfilt(with_parameters).demangle(name)


@lru_cache(maxsize=64)
def _demangle_declaration(mangled: str) -> tuple[str, str] | None:
    """Return the function's name without and with its parameters, or None if LLVM rejects `mangled`."""
    declaration = _get_filter().demangle(mangled)
    if declaration == mangled:  # such as an expression in gcc's old mangling
        return None
    depth, name_start, parameters_start, is_conversion = 0, 0, 0, False
    for token in _TOKEN.finditer(declaration):
        text = token[0]
        if text in ("(", "<", "[", "{"):
            parameters_start = parameters_start if depth else token.start()
            depth += 1
        elif text in (")", ">", "]", "}"):
            depth -= 1
            if depth or text != ")" or parameters_start == name_start:
                continue
            qualifiers = _QUALIFIERS.match(declaration, token.end())
            assert qualifiers
            # Otherwise these are the parameters of an enclosing function, or part of the return type.
            if declaration[qualifiers.end() :].partition(" requires ")[0] == "":
                return declaration[name_start:parameters_start], declaration[name_start : qualifiers.end()]
        elif not depth:
            is_conversion |= text == "operator "
            if text == " " and not is_conversion and not _is_qualifier_of_scope(declaration, token.start()):
                name_start = token.end()
    return declaration, declaration


def _is_qualifier_of_scope(declaration: str, offset: int) -> bool:
    """Return whether the space at `offset` precedes a qualifier of an enclosing function: f() const::g."""
    qualifiers = _QUALIFIERS.match(declaration, offset)
    assert qualifiers
    return qualifiers.end() > offset and declaration.startswith("::", qualifiers.end())
