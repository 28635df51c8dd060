"""Selects the events of a recording by name, and by whether they have the data that a query needs."""

from collections.abc import Sequence
from functools import partial

from bpftrace_perf.abi.computed_addresses import COMPUTED_FIELDS
from bpftrace_perf.engines import recorded_addresses, recorded_events
from bpftrace_perf.errors import ProfilerError, make_unknown_name_error
from bpftrace_perf.events import hazard_events, spe_config
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.features import PerfHeader
from bpftrace_perf.records.perf_data import Recording


def select_recorded_events(
    recording: Recording, requested_names: Sequence[str], sampled_indices: Sequence[int]
) -> list[int]:
    """Return the indices of the events that match `requested_names`. A tracking event must be in `sampled_indices`."""
    get_name = partial(recorded_events.get_event_name, recording.header)
    events = recording.header.events
    if not events and recording.read_errors:
        raise ProfilerError(
            f"{recording.name} is corrupt before its first event attribute: {recording.read_errors[0]}."
        )
    if not events:
        raise ProfilerError(
            f"{recording.name} ends before its first event attribute: the recording did not start."
        )
    sampling_indices = [
        index
        for index, event in enumerate(events)
        if not recorded_events.is_tracking_event(recording.header, event.attr)
    ]
    sampling_indices = sorted({*sampling_indices, *sampled_indices}) or [0]
    for requested_name in requested_names:
        if not any(
            recorded_events.is_selected(get_name(event_index), [requested_name])
            for event_index in sampling_indices
        ):
            raise make_unknown_name_error(
                f"event in {recording.name}",
                requested_name,
                map(get_name, sampling_indices),
            )
    return [
        event_index
        for event_index in sampling_indices
        if recorded_events.is_selected(get_name(event_index), requested_names)
    ]


def explain_unusable_event(
    query: Query, header: PerfHeader, event_index: int, ibs_reason: str | None
) -> str | None:
    """Return what the event lacks for `query`, if anything. `ibs_reason` is what its IBS samples lack."""
    attr = header.events[event_index].attr
    if recorded_events.has_spe_trace(header, attr):
        return spe_config.explain_missing_data(query, attr)
    if recorded_addresses.computes_addresses(query, header, attr):
        return recorded_events.explain_missing_data(
            recorded_addresses.adapt_query(query, header, attr), attr, ("weight", *COMPUTED_FIELDS)
        )
    if reason := recorded_addresses.explain_missing_registers(query, header, attr):
        return reason
    if "hazard" in query.sample_fields:
        source = recorded_events.get_hazard_source(header, attr)
        if reason := hazard_events.explain_missing_hazard_data(source, attr):
            return reason
    derived_fields = recorded_events.get_ibs_raw_fields(query, header, attr)
    return ibs_reason or recorded_events.explain_missing_data(query, attr, derived_fields)
