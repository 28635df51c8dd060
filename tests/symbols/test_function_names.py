"""Which name an address gets when its symbols are missing, unsized, aliased or folded."""

import pytest

from bpftrace_perf.binary.demangling import demangle, demangle_function, demangle_signature
from tests.symbols.files import get_command_output, symbolize_addresses

LOOP = "{ for (volatile long i = 0; i < 100; i++); }"


def compile_c(directory, source, *flags, name="app"):
    (directory / f"{name}.c").write_text(source)
    get_command_output("gcc", "-O1", *flags, f"{name}.c", "-o", name, cwd=directory)
    return directory / name


def read_addresses(program):
    lines = get_command_output("nm", "--defined-only", program).splitlines()
    return {name: int(address, 16) for address, _, name in map(str.split, lines)}


def symbolize_address(directory, program, address):
    return symbolize_addresses(directory, program, [address])[address]


@pytest.mark.parametrize("flags", [(), ("-fno-asynchronous-unwind-tables",)], ids=["fde", "no-fde"])
def test_frame_dummy_does_not_cover_a_stripped_function(tmp_path, flags):
    source = f"static __attribute__((noinline)) void secret(void) {LOOP} int main(void) {{ secret(); }}"
    program = compile_c(tmp_path, source, *flags)
    addresses = read_addresses(program)
    get_command_output("strip", "--strip-symbol=secret", program)
    names = symbolize_addresses(tmp_path, program, [addresses["frame_dummy"], addresses["secret"] + 8])
    assert names[addresses["frame_dummy"]] == "frame_dummy"
    assert names[addresses["secret"] + 8].startswith("app+0x")


def test_unsized_symbol_ends_with_its_fde(tmp_path):
    source = r"""__asm__("with_fde: .cfi_startproc; .skip 32; .cfi_endproc; .skip 32;"
                         "without_fde: .skip 32; .cfi_startproc; .skip 32; .cfi_endproc"); int main(void) {}"""
    program = compile_c(tmp_path, source)
    start = read_addresses(program)["with_fde"]
    assert symbolize_addresses(tmp_path, program, range(start + 31, start + 128, 32)) == {
        start + 31: "with_fde",
        start + 63: f"app+{start + 63:#x}",
        start + 95: "without_fde",
        start + 127: f"app+{start + 96:#x}",
    }


@pytest.mark.parametrize("hash_style", ["gnu", "sysv"])
def test_default_version_is_preferred_with_and_without_section_headers(tmp_path, hash_style):
    (tmp_path / "versions").write_text("V1 { global: release; crelease; function*; local: *; };")
    source = f"""void implementation(void) {LOOP}
        extern void old(void) __attribute__((alias("implementation"))), new(void) __attribute__((alias("old")));
        __asm__(".symver old, crelease@V1; .symver new, release@@V1");"""
    source += "".join(f"int function{index}(void) {{ return {index}; }}" for index in range(40))
    flags = "-shared", "-fPIC", f"-Wl,--version-script=versions,--hash-style={hash_style}"
    program = compile_c(tmp_path, source, *flags)
    addresses = read_addresses(program)
    expected = {addresses[f"function{index}"]: f"function{index}" for index in range(40)}
    expected[addresses["implementation"]] = "release"
    for option in ("--strip-debug", "--strip-all", "--strip-sections"):
        get_command_output("llvm-objcopy-14", option, program)
        assert symbolize_addresses(tmp_path, program, expected) == expected, option


@pytest.mark.parametrize("linker", ["gold", "lld"])
@pytest.mark.parametrize("language", ["c", "c++"])
def test_folded_functions_are_all_named(tmp_path, linker, language):
    source = f"void used(void) {LOOP} void never_called(void) {LOOP} int main(void) {{ used(); }}"
    flags = "-ffunction-sections", f"-fuse-ld={linker}", "-Wl,--icf=all", "-x", language
    program = compile_c(tmp_path, source, *flags)
    [address] = {address for name, address in read_addresses(program).items() if "used" in name} - {
        read_addresses(program).get("_IO_stdin_used")
    }
    assert symbolize_address(tmp_path, program, address) == "never_called (ambiguous: also used)"


def test_aliases_are_not_ambiguous(tmp_path):
    source = f"""void __work(void) {LOOP} int main(void) {{}}
        extern void work(void) __attribute__((alias("__work"))), task(void) __attribute__((weak, alias("work")));"""
    program = compile_c(tmp_path, source, "-fuse-ld=gold")
    assert symbolize_address(tmp_path, program, read_addresses(program)["work"]) == "work"


@pytest.mark.parametrize(
    ("mangled", "name", "signature"),
    [  # llvm-cxxfilt's output without the return type and the constraint
        ("_Z5typedITnDaLi3EEvv", "typed<3>", "typed<3>()"),
        ("_Z5typedITnDaLi3EEvv.cold", "typed<3>", "typed<3>()"),
        ("_Z8requiredIiEvT_Q4trueIS0_E", "required<int>", "required<int>(int)"),
        ("_ZNW3mod5Thing3runEv", "Thing@mod::run", "Thing@mod::run()"),
        ("_ZNKW3mod5ThingltEi", "Thing@mod::operator<", "Thing@mod::operator<(int) const"),
        ("_ZNW3mod5ThingcvmEv", "Thing@mod::operator unsigned long", "Thing@mod::operator unsigned long()"),
        (
            "_ZN12_GLOBAL__N_15typedITnDaLi3EEEPKcv",
            "(anonymous namespace)::typed<3>",
            "(anonymous namespace)::typed<3>()",
        ),
        (
            "_ZZNK1S1fEvENKUlTyT_E_clIiEEDaS0_",
            "S::f() const::'lambda'<typename $T>($T)::operator()<int>",
            "S::f() const::'lambda'<typename $T>($T)::operator()<int>($T) const",
        ),
        ("_Zinvalid", "_Zinvalid", "_Zinvalid"),
    ],
)
def test_cxx20_names_are_demangled(mangled, name, signature):
    assert (demangle(mangled), demangle_signature(mangled)) == (name, signature)
    assert demangle_function(mangled) == (name, signature)


@pytest.mark.parametrize(
    ("mangled", "name"),
    [
        ("_ZNK1a1b1fEPVc", "a::b::f"),
        ("_ZN1a1bD2Ev", "a::b::~b"),
        ("_ZN1a1bclEi", "a::b::operator()"),
        ("_ZN1a12_GLOBAL__N_11fEi", "a::(anonymous namespace)::f"),
        ("_ZN1a1fEi@plt", "a::f@plt"),
    ],
)
def test_name_is_cut_from_the_signature_only_at_the_parameters(mangled, name):
    assert demangle_function(mangled)[0] == name
