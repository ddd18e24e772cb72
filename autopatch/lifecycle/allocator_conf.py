"""Checks PYTORCH_ALLOC_CONF and its kin. torch reads them at the first allocation, or ignores them in silence."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping

from autopatch.core.log import did_you_mean
from autopatch.core.versions import TESTED, release

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first that is set wins

_BOOLEAN_KEY = re.compile(r"expandable_segments|(pinned_use|pinned_free|release_lock|throw_on|graph_capture)_\w+")
_OTHER_VENDORS = re.compile(r"PYTORCH_(NPU|MLU|XPU|HPU|MUSA|MTIA|MPS)_ALLOC_CONF")

# The keys of PYTORCH_ALLOC_CONF that each release added.
ALLOCATOR_KEYS = {
    "2.8": (
        "backend expandable_segments garbage_collection_threshold max_non_split_rounding_mb max_split_size_mb "
        "pinned_num_register_threads pinned_use_background_threads pinned_use_cuda_host_register "
        "pinned_use_hip_host_register release_lock_on_cudamalloc release_lock_on_hipmalloc roundup_power2_divisions"
    ),
    "2.9": "graph_capture_record_stream_reuse",
    "2.10": "per_process_memory_fraction pinned_reserve_segment_size_mb",
    "2.11": "large_segment_size_mb",
    "2.12": "pinned_free_catch_all throw_on_cudamalloc_oom",
    "2.13": "pinned_max_cached_size_mb pinned_max_round_threshold_mb",
    "2.15": "expandable_segments_reserve expandable_segments_reserve_by_class",
}


def allocator_keys(torch_version: str) -> set[str] | None:
    """Return None for a release whose keys we do not know."""
    asked = release(torch_version)
    _, first, last = TESTED["torch"]
    if not release(first) <= asked <= release(last) or re.search(r"dev|a\d", torch_version):
        return None
    return {key for since, keys in ALLOCATOR_KEYS.items() if release(since) <= asked for key in keys.split()}


def at_import(environ: Mapping[str, str] = os.environ) -> list[str]:
    keys = None
    if any(environ.get(variable) for variable in VARIABLES):
        from importlib.metadata import distributions

        installed = next(iter(distributions(name="torch")), None)
        keys = allocator_keys(installed.version) if installed else None
    return findings(environ, keys)


def findings(environ: Mapping[str, str], keys: Collection[str] | None) -> list[str]:
    """`keys` is None where we do not know which keys this torch has."""
    present = [variable for variable in VARIABLES if variable in environ]
    found = list(_misspelt_variables(environ))
    for hidden in present[1:]:
        if environ[hidden].strip() and environ[hidden] != environ[present[0]]:
            found.append(f"{present[0]} hides {hidden}, even if it is empty: torch does not merge them. Set only one.")
    for variable in present:
        found += (f"{variable}: {problem}" for problem in _bad_items(environ[variable], keys))
    return found


def _misspelt_variables(environ: Mapping[str, str]) -> Iterator[str]:
    for name in environ:
        upper = name.upper()
        if ("ALLOC" in upper or "CONF" in upper) and name not in VARIABLES and not _OTHER_VENDORS.fullmatch(name):
            from difflib import get_close_matches

            for meant in get_close_matches(upper, VARIABLES, n=1, cutoff=0.85):
                yield f"torch ignores {name}. Did you mean {meant}?"


def _bad_items(text: str, keys: Collection[str] | None) -> Iterator[str]:
    # torch drops all white space, and a comma inside brackets belongs to a list.
    for item in re.findall(r"(?:\[[^\]]*\]|[^,])+", re.sub(r"\s", "", text)):
        key, separator, value = re.fullmatch(r"([^:=]*)([:=]?)(.*)", item).groups()  # type: ignore[union-attr]
        if keys is not None and key not in keys:
            yield f"this torch has no key {key}.{did_you_mean(key.lower(), keys)}"
        if separator == "=":
            yield f"write {key}:{value}, not {item}"
        elif not value:
            yield f"{key} has no value; write key:value"
        if value.lower() in ("true", "false") and value != value.capitalize():
            yield f"write {key}:{value.capitalize()}; torch knows only True and False"
        elif value and _BOOLEAN_KEY.fullmatch(key) and value not in ("True", "False"):
            yield f"{key} takes True or False, not {value}"
