"""Reads the agent's Settings from a TOML file and options. session/ validates the target and the views."""

import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from bpftrace_perf.agent.settings import (
    Settings,
    ViewConfig,
    build_view_request,
    get_state_directory,
)
from bpftrace_perf.errors import ProfilerError, UsageError, make_unknown_name_error
from bpftrace_perf.events.pmu_events.vendor_names import VendorEventResolver
from bpftrace_perf.events.syntax import parse_event, split_events
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.session.options import ProfileOptions, TargetOptions, build_target
from bpftrace_perf.session.request import get_view, parse_engine
from bpftrace_perf.target.target import Target
from bpftrace_perf.util.option_values import parse_duration_s, parse_positive_integer, split_list_values

_MAX_FILE_BYTES = 64 << 10
_MAX_DOTS_PER_LINE = 200  # in a line; tomllib takes memory by the square of the parts of a key
_MIN_INTERVAL_S = 0.05
_NUMBER = r"(\d{1,15}\.?\d*|\.\d+)"
_FLAG_BY_KEY = {
    "pids": "-p",
    "cpus": "-C",
    "events": "-e",
    "frequency": "-F",
    "period": "-c",
    "name": "--view",
}
_AUTH_KEYS = {"token_file", "no_auth"}
_Values = dict[str, Any]


def _require_scalar(value: object) -> object:
    """Reject values that are too large to quote in an error message."""
    if isinstance(value, list | dict):
        raise UsageError(f"it takes a single value, not a {'list' if isinstance(value, list) else 'table'}")
    if isinstance(value, int) and value.bit_length() > 64:
        raise UsageError("the number is too large")
    return value


def _parse_text(value: object) -> str:
    if type(_require_scalar(value)) not in (str, int, float) or value == "" or "\0" in str(value):
        raise UsageError(f"it takes a text or a number, not {value!r}")
    return str(value)


def _parse_texts(value: object) -> tuple[str, ...]:
    if value == []:
        raise UsageError("the list is empty")
    return tuple(map(_parse_text, value if isinstance(value, list | tuple) else [value]))


def _parse_count(value: object) -> int:
    return parse_positive_integer("it", _parse_text(value), (1 << 63) - 1)


def _parse_seconds(value: object) -> float:
    return parse_duration_s("it", _parse_text(value))


def _parse_interval(value: object) -> float:
    if _parse_seconds(value) < _MIN_INTERVAL_S:
        raise UsageError(f"it takes at least {_MIN_INTERVAL_S} seconds, not {value!r}")
    return _parse_seconds(value)


def _parse_flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"it takes true or false, not {_require_scalar(value)!r}")
    return value


def _parse_budget(value: object) -> float | None:
    if value == "off":
        return None
    match = re.fullmatch(_NUMBER + r"\s*%?", _parse_text(value))
    if not match or not 0 < float(match[1]) <= 100:
        raise UsageError(f"it takes a percentage above 0 and up to 100, or 'off', not {value!r}")
    return float(match[1]) / 100


def _parse_size(value: object) -> int:
    match = re.fullmatch(_NUMBER + r"\s*([KMGT]?)I?B?", _parse_text(value).upper())
    size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if size < 4096:
        raise UsageError(f"it takes a size of at least 4K, such as 500M or 2G, not {value!r}")
    return size


def _parse_listen(value: object) -> str:
    from bpftrace_perf.agent.server import check_listen

    check_listen(_parse_text(value))
    return _parse_text(value)


def _parse_events(value: object) -> tuple[str, ...]:
    for text in _parse_texts(value):
        for name in split_events(text):
            parse_event(name, find_pmus(), VendorEventResolver(None))
    return _parse_texts(value)


_TARGET_KEYS: dict[str, Callable[[Any], Any]] = {
    "pids": _parse_texts,
    "cgroup": _parse_text,
    "cpus": lambda value: ",".join(_parse_texts(value)),
}
_KEYS: dict[str, Callable[[Any], Any]] = _TARGET_KEYS | {
    "dir": _parse_text,
    "listen": _parse_listen,
    "token_file": _parse_text,
    "no_auth": _parse_flag,
    "tls_cert": _parse_text,
    "tls_key": _parse_text,
    "interval": _parse_interval,
    "budget": _parse_budget,
    "sample_cost_ns": lambda value: _parse_count(value) / 1e9,
    "max_age": _parse_seconds,
    "max_size": _parse_size,
    "max_series": _parse_count,
    "engine": lambda value: parse_engine(_parse_text(value)),
}
_VIEW_KEYS: dict[str, Callable[[Any], Any]] = {
    "name": lambda value: get_view(_parse_text(value)).name,
    "events": _parse_events,
    "frequency": _parse_text,
    "period": _parse_count,
    "by": lambda value: tuple(split_list_values(_parse_texts(value))),
    "where": _parse_texts,
    "stacks": _parse_flag,
    "wall": _parse_flag,
    "native_only": _parse_flag,
    "ldlat": _parse_count,
}


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except ProfilerError as error:
        raise UsageError(f"{location}: {error}") from None


def _parse_values(
    raw_values: Mapping[str, object],
    keys: Mapping[str, Callable[[Any], Any]],
    locate_key: Callable[[str], str],
) -> _Values:
    values = {}
    for key, value in raw_values.items():
        with _prefix_errors(locate_key(key)):
            if key not in keys:
                if key in _KEYS | _VIEW_KEYS:
                    raise UsageError(f"it belongs {'above the first' if key in _KEYS else 'in a'} [[view]]")
                raise make_unknown_name_error("key", key, keys)
            values[key] = keys[key](value)
    return values


def _read_file(path: str) -> tuple[_Values, list[_Values]]:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise UsageError(
                f"{path} is too large to be the agent's settings: keep them under {_MAX_FILE_BYTES >> 10} KiB"
            )
        text = content.decode("utf-8-sig")
        for number, line in enumerate(text.split("\n"), 1):
            if line.count(".") > _MAX_DOTS_PER_LINE:
                raise UsageError(
                    f"{path}:{number}: the line has more than {_MAX_DOTS_PER_LINE} dots: split it"
                )
        document = tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise UsageError(f"{path} nests too deeply: no setting needs a list in a list") from None
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from None

    def make_locator(table: int) -> Callable[[str], str]:
        """tomllib keeps no line numbers. Table 0 is the top, and the others are the views."""

        def locate_key(key: str) -> str:
            current = 0
            for number, line in enumerate(text.split("\n"), 1):
                current += bool(re.match(r"\s*\[\[\s*view\s*]]", line))
                match = re.match(rf"""\s*+(\[*)\s*+["']?{re.escape(key)}["']?\s*[=.\]]""", line)
                if match and (current == table or (match[1] and not table)):
                    return f"{path}:{number}: {key}"
            return f"{path}: {key}" + (f" of view {table}" if table else "")

        return locate_key

    tables = document.pop("view", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"{make_locator(0)('view')}: start each view with [[view]], and give it a name")
    if len(tables) > len(VIEWS):
        raise UsageError(f"{path} has {len(tables)} views: give each once, with a list of events")
    locate_key = make_locator(0)
    values, views = _parse_values(document, _KEYS, locate_key), []
    for key in values.keys() & _TARGET_KEYS.keys():
        with _prefix_errors(locate_key(key)):
            build_target(TargetOptions(**{key: values[key]}))
    for number, table in enumerate(tables, 1):
        locate_key = make_locator(number)
        view = {"name": "profile"} | _parse_values(table, _VIEW_KEYS, locate_key)
        for key in table:  # one at a time, so that an error has the key's line number
            with _prefix_errors(locate_key(key)):
                _build_view_config({"name": view["name"], key: view[key]})
        with _prefix_errors(f"{path}: view {number}"):
            _build_view_config(view)
        views.append(view)
    return values, views


def _build_view_config(view: _Values) -> ViewConfig:
    values = dict(view)
    name, stacks, is_optional = (
        values.pop("name"),
        values.pop("stacks", None),
        values.pop("is_optional", False),
    )
    return ViewConfig(build_view_request(ProfileOptions(name, **values), stacks), is_optional)


def read_settings(path: str | None, options: Mapping[str, Any]) -> Settings:
    def parse_options(raw_values: Mapping[str, Any], keys: Mapping[str, Callable[[Any], Any]]) -> _Values:
        specified_values = {key: raw_values[key] for key in keys if raw_values.get(key) not in (None, ())}
        return _parse_values(
            specified_values, keys, lambda key: _FLAG_BY_KEY.get(key, "--" + key.replace("_", "-"))
        )

    values, views = _read_file(path) if path is not None else ({}, [])
    overrides, view_overrides = parse_options(options, _KEYS), parse_options(options, _VIEW_KEYS)
    if options["command"] or options["all_cpus"] or overrides.keys() & _TARGET_KEYS.keys():
        values = {key: value for key, value in values.items() if key not in _TARGET_KEYS}
    if overrides.keys() & _AUTH_KEYS:
        values = {key: value for key, value in values.items() if key not in _AUTH_KEYS}
    values |= overrides
    _validate_server_keys(values)
    if names := split_list_values(options["views"]):
        file_views = {view["name"]: view for view in views}
        views = [parse_options({"name": name}, _VIEW_KEYS) | file_views.get(name, {}) for name in names]
    elif not views:
        is_profile_only = view_overrides.keys() & {"events", "period", "by", "where", "wall"}
        extras = () if is_profile_only else ("mem", "branches")
        views = [{"name": "profile"}, *({"name": name, "is_optional": True} for name in extras)]
    if len({view["name"] for view in views}) < len(views):
        raise UsageError("a view is given twice: give it once, with a list of events")
    if view_overrides.keys() & {"frequency", "period"}:
        views = [{key: view[key] for key in view.keys() - {"frequency", "period"}} for view in views]
    if not values.keys() & {"dir", "listen"}:
        values["dir"] = get_state_directory()
    target = _build_agent_target(values, options)
    defaults = Settings(tuple(_build_view_config(view | view_overrides) for view in views), target)
    return defaults._replace(
        engine=values.get("engine", defaults.engine),
        interval=values.get("interval", defaults.interval),
        budget=values.get("budget", defaults.budget),
        sample_cost=values.get("sample_cost_ns", defaults.sample_cost),
        dir=values.get("dir", defaults.dir),
        max_age=values.get("max_age", defaults.max_age),
        max_size=values.get("max_size", defaults.max_size),
        listen=values.get("listen", defaults.listen),
        max_series=values.get("max_series", defaults.max_series),
        token_file=values.get("token_file", defaults.token_file),
        no_auth=values.get("no_auth", defaults.no_auth),
        tls_cert=values.get("tls_cert", defaults.tls_cert),
        tls_key=values.get("tls_key", defaults.tls_key),
    )


def _validate_server_keys(values: _Values) -> None:
    if values.get("no_auth") and "token_file" in values:
        raise UsageError("--token-file (token_file) and --no-auth (no_auth) are mutually exclusive")
    if "tls_key" in values and "tls_cert" not in values:
        raise UsageError("--tls-key (tls_key) requires --tls-cert (tls_cert)")
    for key in ("token_file", "tls_cert"):
        if key in values and "listen" not in values:
            raise UsageError(f"--{key.replace('_', '-')} ({key}) requires --listen (listen)")


def _build_agent_target(values: _Values, options: Mapping[str, Any]) -> Target:
    selection = {key: values[key] for key in values.keys() & _TARGET_KEYS.keys()}
    target_options = TargetOptions(
        options["command"], all_cpus=options["all_cpus"], duration=options["duration"], **selection
    )
    return build_target(target_options).default_to_system_wide()
