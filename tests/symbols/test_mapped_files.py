"""Names and stacks of code whose file is not simply at its path."""

import os

import pytest

from tests.records.reading import read_report
from tests.records.writer import PerfDataWriter
from tests.symbols.files import BASE, add_build_id, get_command_output, read_build_id, read_code_segments
from tests.symbols.test_function_names import LOOP, compile_c, read_addresses
from tests.symbols.writers import write_archive
from tests.tool import Tool, read_until, start_process, wait_for_exit

TOUCH = """__attribute__((noinline)) static void touch(char *page) { *(volatile char *)page = 1; }
    void NAME(char *pages) { for (int page = 0; page < 50; page++) touch(pages + 4096 * page); }"""
PRELUDE = """#define _GNU_SOURCE
    #include <fcntl.h>
    #include <pthread.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    #include <sys/mman.h>
    #include <unistd.h>
    static char *map_pages(void) { return mmap(0, 50 * 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
"""
# The worker outlives the main thread if there is an argument, and faults when it receives a line.
WAITING_PROGRAM = f"""{PRELUDE}{TOUCH}
    static pthread_t leader;
    void *worker(void *joins) {{
        if (joins) pthread_join(leader, 0);
        write(1, "ready\\n", 6); getchar(); NAME(map_pages()); exit(0);
    }}
    int main(int argc, char **argv) {{
        pthread_t thread; leader = pthread_self();
        pthread_create(&thread, 0, worker, argv[1]);
        if (argv[1]) pthread_exit(0);
        pause();
    }}"""
MOUNT_OVERLAY = (
    "mount -t tmpfs none top; mkdir top/upper top/work; "
    "mount -t overlay none -o lowerdir=lower,upperdir=top/upper,workdir=top/work merged"
)


def count_stack_ends(report, depth):
    return {stack[-depth:]: count for stack, count in report.samples("stack", symbol="touch").items()}


@pytest.mark.usefixtures("needs_root")
@pytest.mark.full
def test_libraries_in_a_zip_have_names_lines_and_stacks(tmp_path):
    flags = "-g", "-shared", "-fPIC", "-nostdlib"
    libraries = [compile_c(tmp_path, TOUCH, *flags, f"-DNAME={name}", name=name) for name in ("one", "two")]
    calls = "".join(
        f'((void (*)(char *))(mmap(0, 8192, 5, MAP_PRIVATE, open("app.apk", 0), {offset})'
        f" + {read_addresses(library)[library.name]}))(map_pages()); usleep(100000);"
        for library, offset in zip(libraries, write_archive(tmp_path / "app.apk", libraries), strict=True)
    )
    program = compile_c(tmp_path, f"{PRELUDE} int main(void) {{ {calls} }}")
    options = "--by", "dso,symbol,line,stack"
    report = Tool("bpf").faults(*options, "--", program, cwd=tmp_path)
    assert report.samples("dso", "line", symbol="touch") == {("one", "one.c:1"): 50, ("two", "two.c:1"): 50}
    assert count_stack_ends(report, 3) == {("main", "one", "touch"): 50, ("main", "two", "touch"): 50}


def test_library_in_a_zip_beside_a_recording_has_names(tmp_path):
    library = compile_c(tmp_path, TOUCH, "-shared", "-fPIC", "-DNAME=entry")
    [offset], writer = write_archive(tmp_path / "base.apk", [library]), PerfDataWriter("<")
    records = writer.mmap("/data/app/base.apk", BASE, 8192, offset)
    records += writer.sample(ip=BASE + read_addresses(library)["entry"], pid=7)
    (tmp_path / "perf.data").write_bytes(writer.file(records))
    assert read_report(tmp_path / "perf.data", "dso,symbol").samples("dso", "symbol") == {("app", "entry"): 1}


@pytest.mark.usefixtures("needs_root")
@pytest.mark.parametrize(
    "script",
    [
        "mount -t tmpfs none top; cp lower/app top/; exec top/app leader-exits",
        f"{MOUNT_OVERLAY}; exec merged/app",
    ],
    ids=["exited-leader", "overlayfs-copy-up"],
)
def test_attached_process_in_a_mount_namespace_has_stacks(tmp_path, script):
    for name in ("lower", "top", "merged"):
        (tmp_path / name).mkdir()
    os.utime(compile_c(tmp_path / "lower", WAITING_PROGRAM, "-DNAME=run", "-fno-inline"), (1, 1))
    tool = Tool("bpf")
    with start_process("unshare", "-m", "sh", "-ec", script, cwd=tmp_path) as target:
        read_until(target.stdout, "ready\n")
        if "overlay" in script:
            os.utime(f"/proc/{target.pid}/root{tmp_path}/merged/app")
        with tool.attached("--by", "symbol,stack", "-p", target.pid) as profiler:
            wait_for_exit(target, "\n")
            report = tool.parse_report(wait_for_exit(profiler))
    assert count_stack_ends(report, 3) == {("worker", "run", "touch"): 50}


@pytest.mark.parametrize(
    "open_call",
    ['memfd_create("vmem", 0)', pytest.param('open("code", O_RDWR | O_CREAT, 0600)', marks=pytest.mark.full)],
)
def test_dual_mapped_code_is_named_by_the_perf_map(tool, tmp_path, open_call):
    source = rf"""{PRELUDE} int main(void) {{
        int fd = {open_call}; char path[64], *pages = map_pages(); ftruncate(fd, 4096);
        char *code = mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_SHARED, fd, 0);
        memcpy(mmap(0, 4096, PROT_WRITE, MAP_SHARED, fd, 0), "\x55\x48\x89\xe5\xc6\x07\x01\x5d\xc3", 9);
        sprintf(path, "/tmp/perf-%d.map", getpid());
        dprintf(creat(path, 0644), "%p 9 touch\n", code);
        (void)*(volatile char *)code;
        for (int page = 0; page < 50; page++) ((void (*)(char *))code)(pages + 4096 * page);
    }}"""
    program = compile_c(tmp_path, source, "-fno-omit-frame-pointer")
    report = tool.faults("--by", "pid,symbol,stack", "--", program, cwd=tmp_path)
    for pid in report.samples("pid", symbol="touch"):
        os.unlink(f"/tmp/perf-{pid}.map")
    assert count_stack_ends(report, 2) == {("main", "touch"): 50}


@pytest.mark.parametrize("linker", ["bfd", "lld"])
def test_debug_file_alone_gives_names_and_lines(tmp_path, linker):
    source = f"int main(void) {{}}\nvoid leaf(void) {LOOP}"
    program = compile_c(tmp_path, source, "-g", f"-fuse-ld={linker}", "-Wl,--build-id")
    get_command_output("objcopy", "--only-keep-debug", program, tmp_path / "symbols")
    [(offset, address, size)], writer = read_code_segments(program), PerfDataWriter("<")
    add_build_id(writer, "/gone/app", read_build_id(program))
    length = -(-(address % 4096 + size) // 4096) * 4096
    records = writer.mmap("/gone/app", BASE + address & -4096, length, offset & -4096)
    records += writer.sample(ip=BASE + read_addresses(program)["leaf"], pid=7)
    (tmp_path / "perf.data").write_bytes(writer.file(records))
    report = read_report(tmp_path / "perf.data", "symbol,line", "--binary", tmp_path / "symbols")
    assert report.samples("symbol", "line") == {("leaf", "app.c:2"): 1}
