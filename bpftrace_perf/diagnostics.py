"""Warnings as data: a code and parameters, which become a sentence only where they are printed or serialized.

Saved reports contain the codes and the parameter names, so do not rename one. A template may be reworded.
"""

from collections.abc import Hashable, Iterable, Mapping
from string import Formatter
from typing import Any, Self

type Parameter = str | int | float | tuple[str, ...]

# The optional parameter that names the event of a report with several. It is printed before the sentence.
EVENT_SCOPE = "scope"

_SAMPLES_LOST = "{count:,} samples were lost: "
_TRUNCATED_STACKS = "some stacks stop short of main or a thread's start: "
_LBR_DEPTH = _TRUNCATED_STACKS + "the LBR holds only the latest calls since sampling began"
_RATE_LOWERED = (
    "to stay within its CPU budget, the agent lowered the sample rate to 1/{divisor:d} of the configured rate"
)

# By code. Beside Python's format specs, `list` joins a tuple with commas, and `more` prints " and N more" if N > 0.
TEMPLATES = {
    # Event configuration
    "sampling_user_only": "sampling user code only: kernel code needs root or CAP_PERFMON",
    "cpu_clock_fallback": "sampling cpu-clock: {reason}",
    "core_type_skipped": "some cores are left out: {reason}",
    "operations_filtered": "{event} samples more than {operations}: the rest count as filtered",
    "frequency_limited": "sampling at {frequency:d} Hz, the most that kernel.perf_event_max_sample_rate allows",
    "event_not_marked": "{event} is not a marked event, so SIER may not describe its samples; r401e0 is one",
    "lbr_not_stitched": "stacks are not stitched: {reason}",
    "ibs_period_rounded": "the period is {period:d}: IBS takes multiples of {alignment:d}",
    "ibs_period_raised": "the period is {period:d}: IBS takes multiples of {alignment:d}, from {min_period:d}",
    "ibs_ldlat_undercount": "with ldlat, IBS drops faster loads uncounted, and on Zen 5 every load that does not "
    "miss L3: periods add up to too little",
    "ibs_l3missonly_undercount": "with l3missonly, IBS drops other samples uncounted: periods add up to too little",
    "spe_period_rounded": "the period is {period:d}: Arm SPE takes multiples of 256, from {min_period:d}",
    "spe_no_frequency": "Arm SPE has no frequency mode: {frequency:d} Hz became a period of {period:d}",
    "spe_no_callchains": "stacks have one frame: Arm SPE records no call stacks",
    # Live sampling
    "raw_engine": "using the raw engine: {reason}",
    "raw_engine_for_event": "using the raw engine for {event}: {reason}",
    "waits_unprivileged": "only waits that last until a periodic read of /proc, about a second, have stacks: "
    "the others need root or CAP_PERFMON",
    "waits_without_stacks": "the waits have no stacks: record them with "
    "`perf record --switch-events -e context-switches/period=1/ -g`",
    "wait_totals_only": "perf summed the waits below its --off-cpu-thresh: their time is included, at the end of "
    "the run, but their number and lengths are unknown",
    "wait_states_merged": "`blocked` is sleeping or uninterruptible, and includes the wait for a CPU after the "
    "wake-up: the BPF engine separates them",
    "wakeup_latency_merged": "`sleeping` and `uninterruptible` include the wait for a CPU after the wake-up: the BPF "
    "engine counts it as `runnable`",
    "frame_pointers_only": "stacks follow frame pointers only: {reason}",
    "threads_missed": "could not attach to all threads of the target in {pass_count:d} passes because new threads "
    "keep starting; some may not be sampled",
    "event_not_scheduled": "{event} never got a counter: sample fewer events, or stop the other users of the PMU",
    "multiplexed": "{event} shared its counter and ran {percent:d}% of the time: "
    "its periods are scaled by {scale:.2f}, and its samples are not",
    "sideband_overflow": "the side-band ring buffer overflowed and missed some mappings, "
    "so some samples have no symbols",
    "allocations_lost": "the target mapped memory faster than it could be traced, "
    "so alloc_site is [unknown] for some of it",
    "unsampled_short_tasks": "[unsampled] is CPU time that no sample covers, such as that of threads that ran for "
    "less than one period; those are sampled by frequency (-F) with root or CAP_PERFMON",
    "unsampled_unprivileged": "[unsampled] is CPU time in the kernel, in threads that ran for less than one period, "
    "or in setuid programs; root or CAP_PERFMON samples the first two",
    "unsampled_occurrences": "[unsampled] holds counted events that no sample covers, such as those of short tasks; "
    "-c 1 samples all",
    "unsampled_detached": "[unsampled] includes CPU time of tasks from which the kernel removed the events: "
    "those that ran a setuid program, or were exiting",
    "unsampled_missed": "[unsampled] is CPU time that the event counted while its samples were lost or throttled",
    "unsampled_short_run": "[unsampled] is CPU time in which no sample was due: the target ran too briefly for this "
    "period; use a higher -F",
    "unsampled_wake_up": "[unsampled] includes CPU time just after the target woke on an unused CPU, "
    "before sampling resumed there",
    # Recordings
    "recording_incomplete": "{file} is incomplete: {reason}. The report covers only the complete records",
    "event_skipped": "left out {event}, which has {reason}",
    "aux_trace_skipped": "skipped the recording's AUX trace; `perf inject --itrace` turns it into samples",
    "corrupt_records": "skipped {count:,} corrupt records",
    "corrupt_timestamps": "some sample timestamps are corrupt: the duration is unknown, and their symbols may be wrong",
    "no_timestamps": "some records have no timestamps, so samples near a fork, exec or mmap may have wrong or no "
    "symbols; record with `perf record -T`",
    "no_callchains": "stacks have one frame: the recording was made without -g",
    "user_stacks_not_unwound": "user stacks that were recorded with --call-graph dwarf are unwound only for "
    "x86-64, arm64 and ppc64le; record with --call-graph fp",
    "deferred_frames_missing": "{count:,} stacks lack their deferred user frames: the thread was still in the kernel "
    "when the recording ended, or the frames were lost; `perf record --call-graph fp`, without defer, takes them "
    "with each sample",
    # Symbols and source
    "no_symbols": "no symbols for {dsos:list}{omitted_count:more}: {reason}",
    "no_types": "types are unknown in {dsos:list}{omitted_count:more}: {reason}",
    "types_need_precision": "types are unknown, as the event samples a later instruction than the access: add :pp to a hardware event, or record a clock with --user-regs",
    "types_skipped": "{percent}% of the samples are at rare instructions whose types were not inferred, to save time: add `field` to --by for all",
    "no_struct_fields": "no struct fields for {dsos:list}{omitted_count:more}: {reason}",
    "no_source_lines": "lines are unknown in {dsos:list}{omitted_count:more}: {reason}",
    "no_inlined_frames": "inlined frames are unknown in {dsos:list}{omitted_count:more}: {reason}",
    "no_lines_or_inlined_frames": "lines and inlined frames are unknown in {dsos:list}{omitted_count:more}: {reason}",
    "debugdata_unreadable": "symbols in .gnu_debugdata were not read: {reason}",
    "debug_files_not_fetched": "some debug files were not fetched: {reason}",
    "perf_map_truncated": "only the last {mebibytes:d} MiB of {file} are used",
    "perf_map_invalid": "no line of {file} is `START SIZE NAME`, in hex and in UTF-8",
    "perf_map_partial_line": "the last line of {file} is not used: add a newline if it is complete",
    "perf_map_unusable": "{file} is not used for JIT names: {reason}",
    "perf_map_unverified": "{file} may be another process's; to use it, pass --symfs /",
    "jitdump_unusable": "{file} is not read to its end: {reason}",
    "jitdump_incomplete": "some JIT code has no names, and its process may not have flushed {file}; profile until "
    "it exits, or have it write a perf map too (node: --perf-basic-prof)",
    "jitdump_clock_unknown": "the timestamps of {file} are not of the samples' clock, so reused addresses are "
    "[ambiguous]; record with `perf record -k 1`, and unset JITDUMP_USE_ARCH_TIMESTAMP",
    "no_jit_symbols": "JIT code has no names: {remedy}",
    "no_unwind_information": "stacks stop in {dsos:list}{omitted_count:more}: {reason}",
    "no_java_symbols": "some Java code has no names: run `jcmd PID Compiler.perfmap` just before profiling "
    "(JDK 17 or newer). For a recording, -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit also works",
    "no_javascript_symbols": "JavaScript functions have no names: run node with --perf-basic-prof, or with --perf-prof "
    "for lines too",
    "no_dotnet_symbols": ".NET methods have no names: run the program with DOTNET_PerfMapEnabled=1",
    "no_python_frames": "{dsos:list} has only native frames: {reason}. With -g, Python 3.12 or newer shows its "
    "functions if it runs with -X perf (or PYTHONPERFSUPPORT=1)",
    "no_python_symbols": "to see Python functions, run Python 3.12 or newer with -X perf (or PYTHONPERFSUPPORT=1), "
    "and use -g",
    # Lost samples: "lost_" and the cause's name in a report's `lost`
    "lost_table_full": _SAMPLES_LOST
    + "the profiler fell behind and its table filled, so it kept a random part and scaled the periods; "
    "a lower rate would help",
    "lost_ring_full": _SAMPLES_LOST + "the ring was full; a lower rate would help",
    "stack_copies_fill_ring": "each sample has a copy of the stack; --call-graph dwarf,8192 copies less, and fp nothing",
    "lost_late_timer": _SAMPLES_LOST
    + "the clock's timer was late, or the ring was full at the very end; a lower rate would help",
    "lost_event_swap": _SAMPLES_LOST + "the agent was preempted while it replaced its perf events",
    "lost_dropped_by_pmu": _SAMPLES_LOST + "the PMU dropped them",
    "lost_corrupt_trace": _SAMPLES_LOST
    + "their trace data is corrupt or truncated; adjacent records count as one",
    "lost_skipped_by_kernel": _SAMPLES_LOST
    + "the kernel skipped the program while another BPF program or map call ran",
    # Arm SPE traces: the counter's name in a report's `trust`
    "corrupt_trace_bytes": "{count:,} bytes of the Arm SPE trace are in no complete record",
    "aux_truncations": "the AUX buffer filled and stopped Arm SPE {count:,} times, so an unknown number of samples "
    "is missing; raise the period with -c",
    "aux_collisions": "Arm SPE reported collisions in {count:,} parts of the trace: samples that follow slow "
    "operations were dropped; raise the period with -c",
    "lost_sideband_records": "{count:,} side-band records were lost, so some samples may have no symbol or "
    "the wrong thread",
    "uncertain_tasks": "{count:,} samples have neither a usable timestamp nor a context packet, and may be "
    "attributed to the wrong thread; record with ts_enable=1 and without -k",
    # The quality of an event's report
    "throttled": "the kernel throttled sampling {count:,} times, so bursts are undercounted; lower the rate",
    "no_branch_records": "{count:,} samples had no branch records",
    "no_samples": "no samples: the target {reason}",
    "no_contention_data": "this event reports no HITM, so contention is unknown; "
    "verdicts rest on who reads and writes where",
    "no_branch_types": "branches without a type are listed if they have several targets, which returns do too; "
    "`perf record -j any,save_type` records types, except with POWER BHRB and AMD BRS",
    "lbr_invalid_index": "{count:,} stacks are not stitched: their hw_idx is not a place in the LBR",
    "kernel_only_stacks": "{count:,} stacks of user tasks have only kernel frames: their user frames were not recorded",
    "stitched_lbr_stacks_truncated": _LBR_DEPTH,
    "lbr_stacks_truncated": _LBR_DEPTH + "; --stitch-lbr can recover more on some CPUs",
    "frame_pointer_stacks_truncated": "some stacks skip callers, or stop short of main or a thread's start: "
    "they were walked by frame pointer; use --call-graph dwarf, "
    "build with -fno-omit-frame-pointer, or for deep recursion raise kernel.perf_event_max_stack",
    "unwind_too_deep": "{count:,} stacks are more than 512 frames deep, or larger than the copy that was "
    "unwound; --call-graph dwarf,65528 copies the most",
    "unwind_no_rule": "{count:,} stacks stop in code that has neither unwind information nor a frame pointer, "
    "or whose file is missing",
    "unwind_table_not_loaded": "{count:,} stacks were taken before their file's unwind table was loaded; "
    "tables are now cached",
    "unwind_without_copy": "{count:,} stacks were walked by frame pointer and are incomplete, because samples came "
    "faster than their stacks could be copied and unwound; a lower rate would help",
    "unwind_unreadable": "{count:,} stacks could not be read: their pages were not in memory",
    "ambiguous_samples": "{count:,} samples span a change of the code at their address, and are shown as [ambiguous]",
    "fields_not_sampled": "this event supplied no {fields:list}; `bpftrace-perf doctor` shows what this CPU can",
    "no_data_mappings": "only variables have names: for the heap, stacks and mapped files, record with `perf record -d`",
    "fields_not_recorded": "this event supplied no {fields:list}",
    # Merging and top
    "time_buckets_widened": "the time buckets were widened to {seconds:g} s, as a report has at most {count:,}",
    "keys_dropped": "merged without {keys:list}, which not every report has",
    "mixed_privilege_levels": "the merged reports sampled different privilege levels",
    "small_rows_merged": "the total grew too large, so stacks and other details of its smallest rows were merged "
    "into {placeholder}",
    # The agent
    "rate_lowered": _RATE_LOWERED,
    "rate_lowered_during": _RATE_LOWERED + ", for {seconds:,.1f} s between {start} and {end}",
    "reports_not_saved": "{count:d} earlier reports could not be saved",
    "intervals_evicted": "{count:d} earlier intervals were no longer held",
    "event_swap_gap": "other tasks could run while the events were being replaced, so some events may be in no report",
    # stat
    "counting_user_only": "counting user code only: kernel code needs root or CAP_PERFMON",
    "cannot_count": "cannot count {events:list}{omitted_count:more}: {reason}",
    "group_split": "{{{events}}} cannot all count at once, so it was split into {group_count:d} groups",
    "uncounted_time": "the counts omit {seconds:.3f} s of CPU time, {percent:d}% of the total: "
    "the kernel removes the counters from a setuid program, and from a task that is exiting",
    "counters_not_scheduled": "some events never got a counter: count for longer, or count fewer",
    # annotate
    "no_source_text": "no source text for {file}{omitted_count:more}: {reason}",
    "source_modified": "{file}{omitted_count:more} changed after the binary was built, so the text may not match",
    "code_unreadable": "only the sampled addresses are shown: the code of {dso} is not in a readable file",
    "machine_unsupported": "only the sampled addresses are shown: {dso} has machine type {machine} "
    "(supported: {supported:list})",
    "function_bounds_unknown": "the bounds of the function that contains {function} are unknown, so it is shown alone",
    # diff
    "rows_renamed": "rows of {old_name} are matched with rows of {new_name}",
    "unstable_keys": "the values of {keys:list} differ between the reports, so rows are matched without them",
    "filter_excludes_unsampled": "the filter excludes the [unsampled] part of {event}, although it may match",
    "cpu_models_differ": "the reports come from different CPU models: {before} and {after}",
    "growth_within_noise": "the {metric} of {event} grew by more than {threshold:g}%, but within noise: "
    "more or longer runs would decide",
    # A sentence of a stored report that matches no other template
    "unclassified": "{text}",
}


# Fallbacks that every run on a machine has. A report's title states them, and they are not logged.
ROUTINE_LABELS = {"cpu_clock_fallback": "no PMU for cycles"}


class _TemplateFormatter(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "list":
            return ", ".join(value)
        if format_spec == "more":
            return f" and {value:d} more" if value else ""
        return format(value, format_spec)


class Diagnostic:
    """An immutable warning. Two are equal if their codes and parameters are; str() returns the sentence."""

    __slots__ = ("_stored_text", "code", "parameters")

    def __init__(self, code: str, /, **parameters: Parameter) -> None:
        self.code = code
        self.parameters: Mapping[str, Parameter] = parameters
        self._stored_text: str | None = None

    @classmethod
    def from_stored(cls, code: str, parameters: Mapping[str, Parameter], text: str) -> Self:
        """Return a diagnostic that prints as `text`: another release may have another template for `code`."""
        diagnostic = cls(code, **parameters)
        diagnostic._stored_text = text
        return diagnostic

    def scope_to_event(self, event_name: str) -> Diagnostic:
        return Diagnostic(self.code, **{**self.parameters, EVENT_SCOPE: event_name})

    @property
    def identity(self) -> Hashable:
        """Equal for diagnostics that differ only in numeric parameters, such as a count in successive intervals."""
        items = self.parameters.items()
        return self.code, frozenset(item for item in items if not isinstance(item[1], int | float))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Diagnostic) and (self.code, self.parameters) == (
            other.code,
            other.parameters,
        )

    def __hash__(self) -> int:
        return hash((self.code, frozenset(self.parameters.items())))

    def __repr__(self) -> str:
        return f"Diagnostic({self.code!r}, **{self.parameters!r})"

    def __str__(self) -> str:
        if self._stored_text is not None:
            return self._stored_text
        sentence = _TemplateFormatter().vformat(TEMPLATES[self.code], (), self.parameters)
        return f"{self.parameters[EVENT_SCOPE]}: {sentence}" if EVENT_SCOPE in self.parameters else sentence


def has_code(diagnostics: Iterable[Diagnostic], *codes: str) -> bool:
    return any(diagnostic.code in codes for diagnostic in diagnostics)


def format_routine_labels(diagnostics: Iterable[Diagnostic]) -> str:
    """Return the suffix of a title."""
    codes = {diagnostic.code for diagnostic in diagnostics}
    return "".join(f", {label}" for code, label in ROUTINE_LABELS.items() if code in codes)
