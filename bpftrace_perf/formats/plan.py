"""`--dry-run`: how each event would be opened and read."""

import json
from collections.abc import Iterator
from typing import Any

from bpftrace_perf.util.escaping import escape_unprintable


def render_plans(plans: list[dict[str, Any]], output_format: str) -> Iterator[str]:
    if output_format == "json":
        yield json.dumps({"events": plans}, indent=1) + "\n"
        return
    for plan in plans:
        reason = f", because {plan['why_not_bpf']}" if plan["why_not_bpf"] else ""
        yield escape_unprintable(f"{plan['event']}: {plan['engine']} engine{reason}") + "\n"
        for part in filter(plan.get, ("leader", "attr")):
            yield f"  {part:<8}" + " ".join(f"{name}={value}" for name, value in plan[part].items()) + "\n"
        yield (
            "  fields  "
            + "; ".join(f"{name} from {source}" for name, source in plan["fields"].items())
            + "\n"
        )
