"""Rules and calls in arm64 and ppc64le code, against Go's own .debug_frame and LLVM."""

import os
import subprocess

import numpy as np
import pytest

from bpftrace_perf.binary import link_register_cfi as fields
from bpftrace_perf.binary.arm64_stack_heights import derive_arm64_rules
from bpftrace_perf.binary.cfi import CfaRule, get_cfa_rules
from bpftrace_perf.binary.debug_frame import read_debug_frame
from bpftrace_perf.binary.eh_frame import parse_fdes
from bpftrace_perf.binary.go.pclntab import ASSEMBLY, read_pclntab
from bpftrace_perf.symbols.direct_calls import _find_power_targets
from bpftrace_perf.unwind.tables import build_unwind_table, look_up_rules
from tests.lab.architectures.guest import find_missing_compiler
from tests.lab.architectures.images import ARM64, STACK_WORKLOAD_SOURCE, WORKLOAD_SOURCE, build_workload
from tests.unwind.test_tables import load_elf
from tests.workloads.go import GO


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["arm64", "ppc64le"])
def test_go_rules_equal_its_debug_frame(architecture, tmp_path):
    command = [GO, "build", "-buildvcs=false", "-o", tmp_path / "program"]
    environment = os.environ | {"GOARCH": architecture, "CGO_ENABLED": "0"}
    subprocess.run(command, cwd=WORKLOAD_SOURCE.with_name("go_workload"), env=environment, check=True)
    elf = load_elf((tmp_path / "program").read_bytes())
    fdes, table = parse_fdes(read_debug_frame(elf), elf, is_debug_frame=True), read_pclntab(elf)
    addresses, expected = fields.evaluate_link_register_fdes(fdes, elf.machine)
    functions = np.searchsorted(table.bounds, addresses.astype(np.int64), "right") - 1
    is_compared = table.get_flags()[functions] & ASSEMBLY == 0
    is_compared &= ~np.isin(table.get_name_offsets()[functions], table.find_name("runtime.sigpanic"))
    is_compared &= np.append(addresses[1:] != addresses[:-1], True)
    [(offset, _, address)] = elf.code_segments
    rules = look_up_rules(build_unwind_table(elf), addresses - np.uint64(address - offset))
    is_compared &= np.isin(get_cfa_rules(rules), (CfaRule.REGISTER_OFFSET, CfaRule.IN_REGISTER))
    mask = ~np.uint64(fields.pack_field(-1, fields.FP_SLOT_BITS))  # .debug_frame omits x29

    assert is_compared.sum() > 0.9 * len(addresses) > 3000
    assert (rules & mask == expected)[is_compared].all()


@pytest.mark.full
@pytest.mark.parametrize("frame_flag", ["-fomit-frame-pointer", "-fno-omit-frame-pointer"])
def test_arm64_rules_from_instructions_equal_the_cfi(frame_flag):
    if reason := find_missing_compiler("arm64-sid"):
        pytest.skip(reason)
    content = build_workload(ARM64, frame_flag, STACK_WORKLOAD_SOURCE).read_bytes()
    elf, (offset, size, address) = load_elf(content), load_elf(content).sections[".text"]
    starts = [
        int(start)
        for start, name in zip(
            elf.symbols.starts, elf.symbols.get_names(np.arange(len(elf.symbols.starts))), strict=True
        )
        if name.startswith(("run_", "handle_", "compare_", "main"))
    ]
    addresses, rules = np.array(
        derive_arm64_rules(address, content[offset : offset + size], starts), np.uint64
    ).T
    expected = look_up_rules(build_unwind_table(elf), addresses - np.uint64(address - offset))

    assert (rules != 0).sum() > 150
    assert (rules == expected)[rules != 0].mean() > 0.95  # GCC describes a store a few instructions late


def test_power_call_targets_equal_llvms():
    source = "bl .+8; b .+4; bl .-0x1000; bla 16; bctrl; bl .+0x1fffffc".replace(";", "\n")
    command = ["llvm-mc-14", "-triple=powerpc64le", "-filetype=obj"]
    elf = load_elf(
        content := subprocess.run(command, input=source.encode(), capture_output=True, check=True).stdout
    )
    text = elf.sections[".text"]

    assert _find_power_targets(content[text.offset :][: text.size]).tolist() == [
        8,
        8 - 0x1000,
        20 + 0x1FFFFFC,
    ]
