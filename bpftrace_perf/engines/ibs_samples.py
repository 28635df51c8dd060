"""Memory fields of recorded IBS samples that lack them: recorded without -d and -W, or before Linux 6.1."""

import re

import numpy as np

from bpftrace_perf.abi import data_src, ibs_registers
from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.engines import recorded_events
from bpftrace_perf.query.query import Query
from bpftrace_perf.records import features
from bpftrace_perf.records.features import PerfHeader
from bpftrace_perf.records.samples import Samples

_FIRST_KERNEL_WITH_DATA_SOURCE = (6, 1)


class IbsSamples:
    """Completes the samples of a recording's IBS events, and detects events that have no memory data."""

    def __init__(self, query: Query, header: PerfHeader) -> None:
        self._query, self._header = query, header
        self._has_data_source: dict[int, bool] = {}  # by event index

    def get_required_fields(self, attr: Attr) -> set[str]:
        """Return the sample fields that parse_samples must read to decode the memory fields."""
        is_decoded = recorded_events.get_ibs_raw_fields(self._query, self._header, attr)
        return {"ibs_registers", "data_src"} if is_decoded else set()

    def fill_memory_fields(self, event_index: int, samples: Samples) -> Samples:
        """Return `samples` with the fields that the driver did not write decoded from the raw payload."""
        attr, fields = self._header.events[event_index].attr, samples.words
        if "raw_linear_address" not in fields:
            if "data_src" in fields and not self._has_data_source.get(event_index) and samples.length:
                is_ibs = recorded_events.is_ibs_op(self._header, attr)
                self._has_data_source[event_index] = not is_ibs or bool(
                    data_src.OP.extract(fields["data_src"]).any()
                )
            return samples
        if not recorded_events.is_ibs_op(self._header, attr):
            return samples._replace(words=fields | ibs_registers.decode_fetch_registers(fields))
        decoded = ibs_registers.decode_op_registers(fields, recorded_events.get_processor(self._header))
        is_written = data_src.OP.extract(fields["data_src"]) != 0 if "data_src" in fields else False
        for name in decoded.keys() & fields.keys():
            decoded[name] = np.where(is_written, fields[name], decoded[name])
        return samples._replace(words=fields | decoded)

    def explain_missing_data(self, event_index: int) -> str | None:
        """Call after the last sample. Return the cause and a hint if the kernel wrote no data source at all."""
        if self._has_data_source.get(event_index, True) or not self._query.view.weights:
            return None
        release = self._header.texts.get(features.OS_RELEASE, "")
        version = re.match(r"(\d{1,4})\.(\d{1,4})", release)
        if version and tuple(map(int, version.groups())) >= _FIRST_KERNEL_WITH_DATA_SOURCE:
            return None
        recorded_on = f", and this was recorded on {version[0]}" if version else ""
        return (
            f"no loads or stores: IBS samples have a data source only from Linux 6.1 on{recorded_on}; "
            "record on a newer kernel, or add the IBS registers with `perf record --raw-samples`"
        )
