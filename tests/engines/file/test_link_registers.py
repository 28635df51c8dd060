"""POWER and arm64 callchains, laid out as the kernel's walkers store them, in functions with known CFI."""

import re
from random import Random

import pytest

from bpftrace_perf.abi.callchain import LINK_REGISTERS
from tests.engines.file.hazard_files import make_machine_writer
from tests.engines.file.test_other_machines import PERF_DATA_DIRECTORY
from tests.lab.cache import run_command
from tests.records.reading import read_report
from tests.records.writer import DEFAULT_SAMPLE_TYPE, KERNEL_MODE, USER_MODE, Event, SampleBit
from tests.skips import skip_unavailable

KERNEL, USER = (1 << 64) - 128, (1 << 64) - 512  # PERF_CONTEXT_*
LOAD_ADDRESS, KERNEL_TEXT = 0x7F_0000_0000, 0xFFFF_8000_8001_0000
LINK_REGISTER = 30
KERNEL_FUNCTIONS = ("_stext", "entry", "handler", "helper", "copy", "_etext")

# Each function is a list of labels and CFI directives. A label is followed by two instructions.
POWER_FUNCTIONS = {
    "main": ["in_main"],
    "caller": ["in_caller", "earlier_in_caller"],
    "leaf": ["in_leaf", "after_recursive_call"],
    "leaf_with_frame": [".cfi_def_cfa_offset 96", "in_leaf_with_frame"],
    "non_leaf": [
        ".cfi_offset 65, 16",
        "in_prologue",
        ".cfi_def_cfa_offset 32",
        "in_body",
        "after_call",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore 65",
        "at_return",
    ],
}
ARM64_FUNCTIONS = {
    "main": ["in_main"],
    "caller": ["in_caller"],
    "leaf": [".cfi_def_cfa_offset 96", "in_leaf", "after_recursive_call"],
    "non_leaf": [
        ".cfi_negate_ra_state",
        "before_prologue",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset 30, -8",
        "in_body",
        "after_call",
        ".cfi_restore 30",
        "at_return",
    ],
}


def build_library(directory, triple, functions, big_endian=False):
    """Return a shared library, and the address at which each label is loaded."""
    lines = []
    for name, body in functions.items():
        lines += [f".type {name}, @function", f"{name}:", ".cfi_startproc", "nop"]
        lines += [line if line.startswith(".") else f"{line}: nop; nop" for line in body]
        lines += [".cfi_endproc", f".size {name}, . - {name}"]
    source, library = directory / "code.s", directory / "code.so"
    source.write_text(".text\n" + "\n".join(lines) + "\n")
    run_command(f"{triple}-as", *["-mbig"] * big_endian, "-o", directory / "code.o", source)
    run_command(f"{triple}-ld", *["-EB"] * big_endian, "-shared", "-o", library, directory / "code.o")
    symbols = re.findall(r"^(\w+) t (\w+)$", run_command(f"{triple}-nm", library), re.MULTILINE)
    addresses = {name: LOAD_ADDRESS + int(address, 16) + 4 for address, name in symbols}
    return library, addresses | {name: KERNEL_TEXT + 0x100 * n + 8 for n, name in enumerate(KERNEL_FUNCTIONS)}


@pytest.fixture(scope="module", params=["<", ">"], ids=["ppc64le", "ppc64"])
def power(request, tmp_path_factory):
    event = Event(DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN)
    writer = make_machine_writer(
        event, "ppc64le" if request.param == "<" else "ppc64", "POWER10", "", request.param
    )
    directory = tmp_path_factory.mktemp("power")
    return writer, *build_library(directory, "powerpc64le-linux-gnu", POWER_FUNCTIONS, request.param == ">")


@pytest.fixture(scope="module")
def arm64(tmp_path_factory):
    registers = 1 << LINK_REGISTER | 1 << 29
    event = Event(
        DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN | SampleBit.REGS_USER | SampleBit.REGS_INTR,
        regs_user=registers,
        regs_intr=registers,
    )
    library = build_library(tmp_path_factory.mktemp("arm64"), "aarch64-linux-gnu", ARM64_FUNCTIONS)
    return make_machine_writer(event, "aarch64", "", ""), *library


def read_stack(platform, directory, chain, link_register=0, container="file"):
    """Return the stack of one sample, outermost frame first. `chain` has markers, numbers and labels."""
    writer, library, addresses = platform
    chain = [addresses.get(entry, entry) for entry in chain]
    kallsyms = directory / "kallsyms"
    kallsyms.write_text("".join(f"{addresses[name] - 8:x} T {name}\n" for name in KERNEL_FUNCTIONS))
    records = writer.mmap(str(library), LOAD_ADDRESS, 0x10000)
    records += writer.mmap("[kernel.kallsyms]_stext", KERNEL_TEXT, 0x1000, KERNEL_TEXT, pid=-1)
    mode = KERNEL_MODE if chain[1] >= KERNEL_TEXT else USER_MODE
    records += writer.sample(mode=mode, ip=chain[1], chain=chain, registers={LINK_REGISTER: link_register})
    (directory / "perf.data").write_bytes(getattr(writer, container)(records))
    report = read_report(directory / "perf.data", "stack", "--symfs", "/", "--kallsyms", kallsyms)
    [stack] = report.samples("stack")
    return " ".join(stack)


@pytest.mark.parametrize(
    ("chain", "expected"),  # the instruction, the link register, the previous frame's save slot, callers
    [
        ("in_leaf in_caller in_main", "main caller leaf"),
        ("in_leaf after_recursive_call after_recursive_call in_main", "main leaf leaf leaf"),
        ("in_leaf_with_frame in_caller earlier_in_caller in_main", "main caller leaf_with_frame"),
        ("in_leaf_with_frame in_caller 4660 in_main", "main caller leaf_with_frame"),
        ("in_leaf_with_frame in_caller 0 in_main", "main caller leaf_with_frame"),
        ("in_prologue in_caller in_main", "main caller non_leaf"),
        ("in_body in_caller in_caller in_main 0", "main caller non_leaf"),
        ("in_body after_call in_caller in_main", "main caller non_leaf"),
        ("in_body after_call after_call in_main", "main non_leaf non_leaf"),
        ("at_return in_caller in_main", "main caller non_leaf"),
        ("KERNEL copy helper 0 entry", "entry helper copy"),
        ("KERNEL copy helper handler entry", "entry handler helper copy"),
        ("KERNEL copy copy helper entry", "entry helper copy"),
        ("KERNEL copy 0 helper entry", "entry helper copy"),
        # A nested interrupt starts another context.
        ("KERNEL copy helper 0 KERNEL handler handler entry", "entry handler helper copy"),
        ("KERNEL copy helper 0 entry USER in_body after_call in_main", "main non_leaf entry helper copy"),
        # SIAR is in user code, and the interrupt came in the kernel.
        ("KERNEL in_leaf helper 0 entry USER after_recursive_call in_caller in_main", "main caller leaf"),
    ],
)
def test_power_stack_has_each_caller_once(power, tmp_path, chain, expected):
    markers = {"KERNEL": KERNEL, "USER": USER}
    entries = [int(word) if word.isdigit() else markers.get(word, word) for word in chain.split()]

    assert read_stack(power, tmp_path, entries if entries[0] == KERNEL else [USER, *entries]) == expected


@pytest.mark.parametrize(
    ("chain", "link_register", "signature", "expected"),
    [
        ([USER, "in_leaf", "in_main"], "in_caller", 0, "main caller leaf"),
        (
            [USER, "in_leaf", "after_recursive_call", "in_main"],
            "after_recursive_call",
            0,
            "main leaf leaf leaf",
        ),
        ([USER, "before_prologue", "in_main"], "in_caller", 0x5A << 48, "main caller non_leaf"),
        ([USER, "before_prologue", "in_main"], "in_caller", 0xB5A5 << 39, "main caller non_leaf"),
        # The frame record is stored, and the frame pointer not yet set.
        ([USER, "in_body", "in_main"], "in_caller", 0, "main caller non_leaf"),
        ([USER, "in_body", "in_caller", "in_main"], "in_caller", 0x5A << 48, "main caller non_leaf"),
        ([USER, "in_body", "in_caller", "in_main"], "after_call", 0, "main caller non_leaf"),
        ([USER, "in_body", "in_caller", "in_main"], None, 0x1234, "main caller non_leaf"),
        ([USER, "at_return", "in_main"], "in_caller", 0, "main caller non_leaf"),
        ([KERNEL, "copy", "entry"], "helper", 0, "entry helper copy"),
        ([KERNEL, "copy", "entry"], "helper", 0xA55A << 48 & ~(1 << 55), "entry helper copy"),
        ([KERNEL, "copy", "helper", "entry"], "helper", 0, "entry helper copy"),
        ([KERNEL, "copy", "helper", "entry"], "copy", 0, "entry helper copy"),
        ([KERNEL, "entry", USER, "in_leaf", "in_main"], "in_caller", 0, "main caller leaf entry"),
    ],
)
def test_arm64_leaf_gets_its_caller(arm64, tmp_path, chain, link_register, signature, expected):
    assert read_stack(arm64, tmp_path, chain, arm64[2].get(link_register, 0) ^ signature) == expected


def test_pipe_mode_reads_the_architecture_before_the_samples(arm64, tmp_path):
    stack = read_stack(arm64, tmp_path, [USER, "in_leaf", "in_main"], arm64[2]["in_caller"], container="pipe")

    assert stack == "main caller leaf"


@pytest.mark.parametrize(
    ("recording", "binary", "function", "fault_count"),
    [
        ("power10-faults-nonleaf.data", "workload-ppc64le", "touch_around_call", 200),
        ("arm64-faults.data", "workload-aarch64", "touch_pages", 1000),
    ],
)
def test_recordings_of_the_real_drivers(recording, binary, function, fault_count):
    directory = PERF_DATA_DIRECTORY / "emulated"
    if not directory.exists():
        skip_unavailable(f"{directory} is missing")
    stacks = read_report(directory / recording, "stack", "--binary", directory / binary).samples("stack")

    assert {stack[stack.index("main") :]: count for stack, count in stacks.items() if function in stack} == {
        ("main", "call_outer", "call_middle", function): fault_count
    }


@pytest.mark.parametrize("architecture", ["ppc64le", "aarch64"])
def test_arbitrary_callchains_lose_no_sample(arm64, tmp_path, architecture):
    arm64_writer, library, addresses = arm64
    writer, random = make_machine_writer(arm64_writer.events[0], architecture, "", ""), Random(1)
    entries = [KERNEL, USER, USER, 0, 1, (1 << 64) - 1, LINK_REGISTERS, *addresses.values()]
    records = writer.mmap(str(library), LOAD_ADDRESS, 0x10000) + b"".join(
        writer.sample(
            chain=random.choices(entries, k=random.randrange(8)),
            registers={LINK_REGISTER: random.choice(entries)},
        )
        for _ in range(2000)
    )
    (tmp_path / "perf.data").write_bytes(writer.file(records))

    assert read_report(tmp_path / "perf.data", "stack", "--symfs", "/").totals["samples"] == 2000
