"""Estimates the size of a KeyResolver's caches, by which long runs decide to restart."""

from bpftrace_perf.aggregation.key_resolver import KeyResolver

_BYTES_PER_STRING, _BYTES_PER_DSO = 400, 2000  # including their entries in every cache


def estimate_cache_bytes(resolver: KeyResolver) -> int:
    """Estimate the memory that `resolver.evict_before()` does not free."""
    dsos, key_cache = resolver.spaces.dsos, resolver.key_cache
    tables = [dso.loaded.symbols for dso in dsos if dso.loaded]
    return (
        _BYTES_PER_STRING * (resolver.string_table.count() + len(resolver.cgroups))
        + _BYTES_PER_STRING * (resolver.source.lines.count_cached_addresses() if resolver.source else 0)
        + _BYTES_PER_STRING * (resolver.types.count_cached_addresses() if resolver.types else 0)
        + _BYTES_PER_DSO * len(dsos)
        + resolver.symbolizer.cache_bytes
        + (key_cache.size_bytes if key_cache else 0)
        + (resolver.link_registers.frame_states.cache_bytes if resolver.link_registers else 0)
        + sum(table.estimate_cache_bytes() for table in tables)
        + resolver.symbolizer.dynamic_code.estimate_cache_bytes()
    )
