"""Which formats and options each command takes. The command line needs these before any slow import."""

from bpftrace_perf.query.views import FORMATS, View

COMPILER_FORMATS = ("profgen", "bolt")
ANNOTATE_FORMATS = ("table", "json")
STAT_FORMATS = ("table", "json", "csv")
DIFF_FORMATS = ("table", "json", "csv", "html")
# For each field of ProfileOptions that only some views take: its flag, and those views' sources.
SOURCE_OPTIONS = {
    "operations": ("--type", ("loads",)),
    "wall": ("--wall", ("cycles",)),
    "ldlat": ("--ldlat", ("loads", "accesses", "hazards")),
    "branch_filter": ("--branch-filter", ("branches",)),
}
# The fields of ProfileOptions that `annotate` rejects, with their flags.
NON_ANNOTATE_OPTIONS = {
    "stacks": "-g",
    "inline": "--inline",
    "children": "--children",
    "wall": "--wall",
    "stitch_lbr": "--stitch-lbr",
    "call_graph": "--call-graph",
    "blocks": "--blocks",
    "targets": "--targets",
    "min_count": "--min-count",
}


def takes_option(view: View, name: str) -> bool:
    return name not in SOURCE_OPTIONS or view.source in SOURCE_OPTIONS[name][1]


def get_view_formats(view: View) -> tuple[str, ...]:
    return FORMATS + COMPILER_FORMATS if view.uses_branch_stack else FORMATS
