"""Programs whose samples are known in advance, built on first use."""

import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent
ARENA = 0x200000000000  # as in faults.c
PAGE = 4096


class Workloads:
    def __init__(self, directory):
        self._directory = directory

    def build(self, name, source, *flags):
        program = self._directory / name
        if not program.exists():
            compiler = "g++" if source.endswith(".cpp") else "gcc"
            # Without optimisation even a leaf function sets up its frame.
            defaults = ["-O0", "-fno-omit-frame-pointer", "-pthread", "-fPIE", "-pie"]
            subprocess.run([compiler, *defaults, *flags, "-o", program, SOURCES / source], check=True)
        return program

    def faults(self, function="touch"):
        """faults.c, whose counted faults all happen in `function`."""
        # The linker's own id leaves out the symbol table, which is all that these builds differ in.
        build_id = f"-Wl,--build-id=0x{function.encode().hex():0<40}"
        return self.build(f"faults-{function}", "faults.c", f"-DTOUCH={function}", build_id)

    def library(self, function):
        return self.build(f"lib{function}.so", "faults.c", f"-DTOUCH={function}", "-fPIC", "-shared")


def read_symbol_addresses(program):
    listing = subprocess.check_output(["nm", "--defined-only", program], text=True)
    return {name: int(address, 16) for address, _, name in map(str.split, listing.splitlines())}
