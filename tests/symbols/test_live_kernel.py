"""Loads and unloads modules and BPF programs in a fake kernel."""

import io
import os
import types

import pytest

from bpftrace_perf.kernel import bpf, machine
from bpftrace_perf.symbols.files import kallsyms_cache, live_kernel
from tests.columns import make_uint64_array

TEXT_BASE, MODULE_BASE = 0xFFFFFFFF81000000, 0xFFFFFFFFC0000000
ADDRESSES = make_uint64_array([MODULE_BASE + 0x10, MODULE_BASE + 0x110])


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


class FakeKernel:
    def __init__(self, monkeypatch, *symbols):
        self.program_count = self.read_count = 0
        self.boot_id, self.module_inode, self.hides_addresses = "first", 1, False
        self.load(*symbols)
        monkeypatch.setattr(live_kernel, "open", self._open_kallsyms, raising=False)
        monkeypatch.setattr(kallsyms_cache, "open", self._make_kallsyms, raising=False)
        fake_os = types.SimpleNamespace(stat=lambda _: os.stat_result((0, self.module_inode, *[0] * 8)))
        monkeypatch.setattr(kallsyms_cache, "os", fake_os)
        monkeypatch.setattr(bpf, "find_last_program_id", lambda _: self.program_count)
        monkeypatch.setattr(machine, "read_text", self._read_proc_file)
        self.start_run()

    def start_run(self):
        self.binary = live_kernel.make_kernel_dso()
        return self.binary.load_elf()

    def load(self, *symbols):
        """Each of `symbols` is (offset, name, module)."""
        self.symbols = symbols
        self.program_count += any(module == "bpf" for _, _, module in symbols)

    def resolve_names(self, oldest_sample=0):
        self.binary.provider.evict_before(oldest_sample)
        return [symbol and (symbol.name or "?") for symbol in self.binary.provider.find(0, ADDRESSES)]

    def _open_kallsyms(self, *_, **__):
        self.read_count += 1
        return self._make_kallsyms()

    def _make_kallsyms(self, *_, **__):
        rows = [(0x1000, "A cpu_debug_store"), (TEXT_BASE, "T _text"), (TEXT_BASE + 0x40, "T _etext")]
        rows += [(MODULE_BASE + offset, f"t {name}\t[{module}]") for offset, name, module in self.symbols]
        lines = [f"{0 if self.hides_addresses else address:016x} {rest}\n" for address, rest in rows]
        return io.BytesIO("".join(lines).encode())

    def _read_proc_file(self, path):
        if path.endswith("boot_id"):
            return self.boot_id
        offsets = {module: offset for offset, _, module in reversed(self.symbols) if module != "bpf"}
        return "\n".join(
            f"{module} 4096 0 - Live {MODULE_BASE + offset:#x}" for module, offset in offsets.items()
        )


def test_nothing_is_read_while_nothing_changes(monkeypatch):
    kernel = FakeKernel(monkeypatch, (0, "probe", "disk"))
    assert [kernel.resolve_names() for _ in range(3)] == [["probe", "probe"]] * 3
    assert kernel.read_count == 1


@pytest.mark.parametrize(
    ("after", "expected_during", "expected_after"),
    [
        ([(0, "a", "bpf"), (0x100, "b", "bpf"), (0x200, "z", "disk")], ["a", "b"], ["a", "b"]),
        ([(0, "b", "bpf"), (0x200, "z", "disk")], ["?", "?"], ["b", "b"]),
        ([], ["a", "a"], [None, None]),
    ],
    ids=["added", "replaced", "unloaded"],
)
def test_samples_near_a_reload_use_both_symbol_tables(monkeypatch, after, expected_during, expected_after):
    kernel = FakeKernel(monkeypatch, (0, "a", "bpf"), (0x200, "z", "disk"))
    kernel.load(*after)
    assert kernel.resolve_names() == expected_during
    assert kernel.resolve_names(machine.get_monotonic_ns()) == expected_after


def test_constant_loading_is_rate_limited(monkeypatch):
    kernel = FakeKernel(monkeypatch, (0, "probe", "disk"))
    for index in range(100):
        kernel.load((0, "probe", "disk"), (0x100, f"program{index}", "bpf"))
        assert kernel.resolve_names(machine.get_monotonic_ns())[1] in ("?", None, f"program{index}")
    assert kernel.resolve_names(machine.get_monotonic_ns()) == ["probe", None]
    assert kernel.read_count < 20


DISK_SYMBOLS = (0, "probe", "disk"), (0x100, "submit", "disk"), (0x200, "remove", "disk")


def test_second_run_uses_cached_symbols(monkeypatch):
    kernel = FakeKernel(monkeypatch, *DISK_SYMBOLS)
    symbols = kernel.start_run().symbols
    assert symbols.find(make_uint64_array([TEXT_BASE - 1, TEXT_BASE + 0x3F, TEXT_BASE + 0x40])).tolist() == [
        -1,
        0,
        -1,
    ]
    assert symbols.get_name(0) == "_text"
    assert kernel.resolve_names() == ["probe", "submit"]
    assert kernel.read_count == 1


def test_cache_holds_no_addresses_and_is_private(monkeypatch, tmp_path):
    FakeKernel(monkeypatch, *DISK_SYMBOLS)
    paths = list(tmp_path.glob("bpftrace-perf/*"))
    assert len(paths) == 2
    for path in paths:
        assert path.stat().st_mode & 0o077 == 0
        assert b"\xff" * 4 not in path.read_bytes()[:-8] and b"ffffffff" not in path.read_bytes()


def test_cache_is_unused_when_addresses_are_hidden(monkeypatch):
    kernel = FakeKernel(monkeypatch, *DISK_SYMBOLS)
    kernel.hides_addresses = True
    assert not len(kernel.start_run().symbols.starts)
    assert "hides its addresses" in kernel.binary.load_error
    assert kernel.resolve_names() == [None, None]


@pytest.mark.parametrize("changed_attribute", ["boot_id", "module_inode"])
def test_reboot_or_module_reload_invalidates_cache(monkeypatch, changed_attribute):
    kernel = FakeKernel(monkeypatch, *DISK_SYMBOLS)
    setattr(kernel, changed_attribute, 2)
    kernel.load((0, "open", "disk"), (0x100, "close", "disk"), (0x200, "remove", "disk"))
    kernel.start_run()
    assert kernel.resolve_names() == ["open", "close"]


def test_cached_module_symbol_does_not_cover_later_bpf_program(monkeypatch):
    kernel = FakeKernel(monkeypatch, (0, "probe", "disk"), (0x80, "remove", "disk"))
    kernel.load(*kernel.symbols, (0x100, "filter", "bpf"))
    kernel.start_run()
    assert kernel.resolve_names() == ["probe", "filter"]
