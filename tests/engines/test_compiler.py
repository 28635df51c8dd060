"""A running profiler must not combine its Python code with the BPF source of another version."""

import shutil

import pytest

from bpftrace_perf.engines.bpf import compiler
from bpftrace_perf.errors import ProfilerError


def test_upgraded_source_is_never_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "compile_text", lambda text: b"instructions")
    with compiler.compile_cached("#define CACHED\n"):
        monkeypatch.setattr(
            compiler, "SOURCE_DIRECTORY", shutil.copytree(compiler.SOURCE_DIRECTORY, tmp_path / "bpf")
        )
    (tmp_path / "bpf/table.h").write_text("/* another version */")
    with compiler.compile_cached("#define CACHED\n") as instructions:
        assert instructions == b"instructions"
    with pytest.raises(ProfilerError, match="restart it"), compiler.compile_cached("#define NOT_CACHED\n"):
        pass
