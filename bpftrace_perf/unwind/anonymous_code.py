"""Recognizes generated code, which has no unwind table."""

from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.dynamic_code import DynamicCodeDso


def is_anonymous_code(dso: Dso) -> bool:
    has_no_file = isinstance(dso, DynamicCodeDso) and not dso.is_kernel
    return has_no_file and not dso.load_mapped_elf().code_segments
