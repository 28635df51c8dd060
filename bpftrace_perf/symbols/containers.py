"""Derives the container and the systemd unit from a cgroup path."""

import re
from functools import lru_cache

NONE = "[none]"
# Matches Docker, containerd, CRI-O and Podman under the systemd or cgroupfs driver, and captures the 12
# digits that `docker ps` shows; conmon is outside the container. For LXC and Incus it captures the name.
_CONTAINER = re.compile(
    r"(?:(?:docker|cri-containerd|crio|libpod|nerdctl)-)?([0-9a-f]{12})[0-9a-f]{52}(?:\.scope)?|lxc\.payload\.(.+)"
)
_UNIT_SUFFIXES = (".service", ".scope", ".socket", ".mount", ".swap")


@lru_cache(maxsize=512)
def parse_container_and_unit(cgroup: str) -> tuple[str, str]:
    """Return the outermost container and unit, which are those the host's tools list, or "" for none."""
    parts = cgroup.split("/")
    container = next((match[1] or match[2] for part in parts if (match := _CONTAINER.fullmatch(part))), "")
    unit = next((part for part in parts if part.endswith(_UNIT_SUFFIXES)), "")
    return container, unit


def resolve_cgroup_key(key: str, cgroup: str | None) -> str | None:
    """Return the value of `key` (cgroup, container or unit). Without a path, container and unit are None."""
    if key == "cgroup":
        return cgroup
    if cgroup is None or not cgroup.startswith("/"):
        return None
    return parse_container_and_unit(cgroup)[key == "unit"] or NONE
