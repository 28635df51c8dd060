"""The code objects and stacks that a BPF program has copied from Python processes."""

from collections.abc import Iterable

from bpftrace_perf.abi.python_frames import CODE_MASK, FRAME


class PythonRecords:
    """Records by key; abi/python_frames.py describes them.

    To bound their memory, the program emits them again in each generation, and only two generations are kept.
    """

    def __init__(self, error: str = "") -> None:
        self.error = error  # why the program cannot read frames
        self._current: dict[int, bytes] = {}
        self._previous: dict[int, bytes] = {}

    def add(self, records: Iterable[bytes], starts_generation: bool = False) -> PythonRecords:
        if starts_generation:
            self._previous, self._current = self._current, {}
        self._current.update((int.from_bytes(record[:8], "little"), record) for record in records)
        return self

    def retain_stacks(self, keys: Iterable[int]) -> None:
        """Move the stack records with `keys`, and their code records, into the current generation."""
        for key in keys:
            if key not in self._current and (record := self._previous.get(key)):
                code_keys = {frame & CODE_MASK | FRAME for frame in memoryview(record).cast("Q")[1:]}
                self.add([record, *filter(None, map(self.get_record, code_keys))])

    def get_record(self, key: int) -> bytes:
        """Return b"" if the record was lost."""
        return self._current.get(key) or self._previous.get(key, b"")
