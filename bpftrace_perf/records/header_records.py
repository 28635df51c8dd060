"""The records that perf synthesizes to extend a recording's header. A pipe has no other header."""

import struct
from contextlib import suppress

import numpy as np

from bpftrace_perf.records.features import MIN_ATTR_BYTES, PerfHeader
from bpftrace_perf.records.framing import Records

HEADER_ATTR = 64  # also PERF_RECORD_USER_TYPE_START: the kernel writes only lower types
_EVENT_TYPE, _BUILD_ID, _AUXTRACE_INFO, _EVENT_UPDATE, _TIME_CONV, _FEATURE = 65, 67, 70, 78, 79, 80
HEADER_TYPES = (HEADER_ATTR, _EVENT_TYPE, _BUILD_ID, _EVENT_UPDATE, _FEATURE, _AUXTRACE_INFO, _TIME_CONV)


def apply_header_records(header: PerfHeader, records: Records) -> None:
    """Add the records of HEADER_TYPES to `header`, skipping truncated ones."""
    records = records.take(np.isin(records.kinds, HEADER_TYPES))
    for record_type, misc, body in zip(
        records.kinds.tolist(), records.get_misc_fields().tolist(), records.get_bodies(), strict=True
    ):
        with suppress(struct.error):
            if record_type == HEADER_ATTR and len(body) >= MIN_ATTR_BYTES:
                size = struct.unpack_from(header.order + "I", body, 4)[0] or MIN_ATTR_BYTES
                header.add_event(body[:size], body[size:])
            elif record_type == _EVENT_TYPE:
                header.add_event_type(body)
            elif record_type == _BUILD_ID:
                header.add_build_id(misc, body)
            elif record_type == _EVENT_UPDATE:
                header.add_event_update(body)
            elif record_type == _AUXTRACE_INFO:
                header.add_auxtrace_info(body)
            elif record_type == _TIME_CONV:
                header.time_conversion = body
            elif record_type == _FEATURE:
                header.add_feature(struct.unpack_from(header.order + "Q", body)[0], body[8:])
