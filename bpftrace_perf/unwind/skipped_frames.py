"""Finds the frames whose caller a walk by frame pointer skips."""

import numpy as np

from bpftrace_perf.binary.cfi import CfaRule, get_cfa_rules, has_frame_pointer
from bpftrace_perf.binary.go.pclntab import is_go_program
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.unwind.architectures import ARCHITECTURES
from bpftrace_perf.unwind.tables import SparseRules
from bpftrace_perf.unwind.unwinder import Unwinder
from bpftrace_perf.util.arrays import BoolMask, UInt64Array
from bpftrace_perf.util.lru import LruDict

_UNDECIDED_RULES = (CfaRule.NONE, CfaRule.OUTERMOST)
_MIN_SPARSE_BYTES = 64 << 10  # of .eh_frame
_MAX_CACHED_FILES = 16


class _SparseUnwinder(Unwinder):
    """Builds no table for a large file: that takes up to a second, and few of its rules are needed."""

    def __init__(self, spaces: AddressSpaceHistory) -> None:
        super().__init__(spaces, ARCHITECTURES["x86_64"])
        self._sparse_rules: LruDict[Dso, SparseRules] = LruDict(_MAX_CACHED_FILES)

    def _look_up_rules(self, dso: Dso, offsets: UInt64Array) -> UInt64Array | int:
        elf = dso.load_mapped_elf()
        section = elf.sections.get(".eh_frame")
        if (
            not section
            or section.size < _MIN_SPARSE_BYTES
            or elf.machine != "EM_X86_64"
            or is_go_program(elf)
        ):
            return super()._look_up_rules(dso, offsets)
        rules = self._sparse_rules[dso] if dso in self._sparse_rules else SparseRules(elf)
        self._sparse_rules.put(dso, rules)
        return rules.look_up(offsets)


class FramelessCodeFinder:
    def __init__(self, spaces: AddressSpaceHistory) -> None:
        self._unwinder = _SparseUnwinder(spaces)

    def find_frameless(self, pids: UInt64Array, times: UInt64Array, addresses: UInt64Array) -> BoolMask:
        """Return whether each address is in x86-64 code whose unwind rule shows that rbp is not its frame's."""
        rules, _ = self._unwinder.find_rules(pids, times, addresses)
        is_frameless: BoolMask = ~has_frame_pointer(rules) & ~np.isin(get_cfa_rules(rules), _UNDECIDED_RULES)
        return is_frameless
