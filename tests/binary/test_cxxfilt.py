"""The demangler for architectures without multi-demangle gives the same names."""

import pytest

from bpftrace_perf.binary.cxxfilt import CxxFilt

NAMES = {
    "_ZN5store5TableIiE4fillEPcl": "store::Table<int>::fill",
    "_ZNK1aplERKS_": "a::operator+",
    "_ZN4core3fmt5write17h0123456789abcdefE": "core::fmt::write",
    "_RNvNtCs1234_7mycrate3foo3bar": "mycrate::foo::bar",
    "_Znonsense": "_Znonsense",
    "_Z3fooi\n_Z3bari": "_Z3fooi\n_Z3bari",
}


@pytest.mark.parametrize("name", NAMES)
def test_name_is_demangled_without_parameters(name):
    assert CxxFilt().demangle(name) == NAMES[name]


def test_exponential_name_stays_mangled_and_later_names_work():
    digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    name = "_Z1fI1aIiE" + "".join(f"S0_IS{digit}_S{digit}_E" for digit in digits[1:]) + "Evv"
    demangler = CxxFilt()
    assert (demangler.demangle(name), demangler.demangle("_Z3fooi")) == (name, "foo")


def test_name_stays_mangled_without_binutils(monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    assert CxxFilt().demangle("_Z3fooi") == "_Z3fooi"
