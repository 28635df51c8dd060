"""The stack of a precise sample whose interrupt arrived elsewhere in the call graph of skid.c."""

import pytest

from tests.records.reading import read_report
from tests.records.writer import DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, SampleBit
from tests.symbols.source_code.recordings import BASE
from tests.workloads import read_symbol_addresses

USER_CONTEXT, KERNEL_CONTEXT = (1 << 64) - 512, (1 << 64) - 128
KERNEL_FRAMES = (KERNEL_CONTEXT, 0xFFFFFFFF81000100, 0xFFFFFFFF81000200)


def read_stack(directory, program, interrupt_stack, kernel_frames=(), precise_ip=2):
    """Return the reported stack of one sample in `sampled`. Both stacks are outermost first."""
    addresses = {name: BASE + address for name, address in read_symbol_addresses(program).items()}
    writer = PerfDataWriter(
        "<",
        Event(
            DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN, bits=(("sample_id_all", 1), ("precise_ip", precise_ip))
        ),
    )
    chain = [*kernel_frames, USER_CONTEXT, *(addresses[name] + 4 for name in reversed(interrupt_stack))]
    records = writer.mmap(str(program), BASE, 1 << 16, 0) + writer.sample(
        ip=addresses["sampled"], chain=chain
    )
    (directory / "perf.data").write_bytes(writer.file(records))
    [row] = read_report(directory / "perf.data", "stack", "--symfs", "/").event["rows"]
    return " ".join(row["keys"]["stack"])


@pytest.mark.parametrize("kernel_frames", [(), KERNEL_FRAMES], ids=["user", "kernel"])
@pytest.mark.parametrize(
    ("interrupt_stack", "expected"),
    [
        ("main caller sampled", "main caller sampled"),
        ("main caller sampled helper", "main caller sampled"),
        ("main caller", "main caller sampled"),
        ("main caller sibling", "main caller sampled"),
        ("main caller sibling helper", "main caller sampled"),
        ("main indirect_caller", "main sampled"),
        ("", "sampled"),
    ],
)
def test_stack_ends_in_the_sampled_function(tmp_path, workloads, kernel_frames, interrupt_stack, expected):
    program = workloads.build("skid", "skid.c")

    assert read_stack(tmp_path, program, interrupt_stack.split(), kernel_frames) == expected


def test_stack_of_an_imprecise_event_is_unchanged(tmp_path, workloads):
    program = workloads.build("skid", "skid.c")

    assert read_stack(tmp_path, program, ["main", "caller"], precise_ip=0) == "main caller"
