"""Reads the vDSO, which the kernel maps into every process and which has no file."""

import io
import os
from functools import partial

from bpftrace_perf.binary.elf import Elf, read_elf
from bpftrace_perf.kernel import procfs
from bpftrace_perf.kernel.syscalls import read_memory
from bpftrace_perf.symbols.dso import VDSO_NAME


def read_own_vdso() -> Elf:
    regions = [region for region in procfs.read_regions(os.getpid(), False) if region.path == VDSO_NAME]
    if not regions:
        return Elf()
    reopen = partial(io.BytesIO, read_memory(regions[0].start, regions[0].end - regions[0].start))
    return read_elf(reopen())._replace(reopen=reopen)
