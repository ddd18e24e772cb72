"""What identifies one of inductor's kernels and its config, the same in every process."""

from __future__ import annotations

import hashlib
import re
import sys
from typing import Any

from autopatch.patches.triton import describe
from autopatch.pins.launch import Items

# These say where a kernel runs and is kept, or what is logged of it, not what it is.
_INCIDENTAL = re.compile(r"^(kernel_(name|num_gb|flop)|backend_hash|store_cubin|device|profile_.*|.*_caches?)$")
_NEVER_REFINED = ("TEMPLATE", "USER_AUTOTUNE", "FIXED")

IS_CANDIDATE = "is a candidate"  # a scope value: the kernels that are built now are built only to be timed


def name_of(tuner: Any) -> str:
    return re.sub(r"_\d+$", "", str(tuner.inductor_meta.get("kernel_name", tuner.fn.__name__)))


def label(name: str) -> str:
    return f"inductor:{name}"


def id_of(tuner: Any) -> str:
    code = re.sub(r"def \w+", "def", tuner.fn.src, count=1)  # its name has its number in the graph
    metas = tuner.inductor_meta, tuner.triton_meta
    essentials = [{name: value for name, value in meta.items() if not _INCIDENTAL.match(name)} for meta in metas]
    return digest((code, tuner.size_hints, essentials))


def digest(value: Any) -> str:
    return hashlib.sha256(repr(_in_order(value)).encode()).hexdigest()[:24]


def _in_order(value: Any) -> Any:
    """Sort all dicts and sets in a value, so that its text does not depend on Python's hash seed."""
    if isinstance(value, dict):
        return sorted((str(key), _in_order(item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return list(map(_in_order, value))
    return describe.plain(value)


def values_of(config: Any) -> Items:
    return describe.items(sys.modules["torch._inductor.runtime.triton_heuristics"].config_to_dict(config))


def is_refined(tuner: Any) -> bool:
    """Whether a search such as coordinate descent goes on from the grid's winner."""
    meta = tuner.inductor_meta
    wanted = meta.get("coordinate_descent_tuning") or meta.get("combo_tuning_groups")
    return bool(wanted) and getattr(tuner.heuristic_type, "name", None) not in _NEVER_REFINED


def is_from_cache(tuner: Any) -> bool:
    return (tuner.autotune_cache_info or {}).get("autotune_cache_state") == "hit"
