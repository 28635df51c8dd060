"""Explains why samples in a Python interpreter have only native frames."""

from collections.abc import Sequence

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.python_records import PythonRecords
from bpftrace_perf.query.query import Query
from bpftrace_perf.symbols.dso import Dso

_ENGINE_REASON = "only the BPF engine reads Python frames"
_NO_SECTION_REASON = "it is older than CPython 3.13, or has no section headers"


class PythonWarnings:
    def __init__(self, query: Query) -> None:
        self._query = query
        self._engine_error = ""

    def note_engine(self, records: PythonRecords | None) -> None:
        """`records` is None if the engine of a batch never reads frames."""
        self._engine_error = self._engine_error or (records.error if records else _ENGINE_REASON)

    def get_warnings(self, interpreters: Sequence[Dso]) -> list[Diagnostic]:
        if not interpreters or not self._query.reads_python:
            return []
        if not any(dso.file_id for dso in interpreters):  # a recording
            return [Diagnostic("no_python_symbols")]
        names_by_reason: dict[str, dict[str, None]] = {}
        for dso in interpreters:
            if reason := (dso.cpython.error if dso.cpython else _NO_SECTION_REASON) or self._engine_error:
                names_by_reason.setdefault(reason, {})[dso.name] = None
        return [
            Diagnostic("no_python_frames", dsos=tuple(names), reason=reason)
            for reason, names in names_by_reason.items()
        ]
