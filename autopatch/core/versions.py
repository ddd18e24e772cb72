"""All that we know of upstream by release number. A new release changes this file alone, unless a hazard changed."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from .errors import Untested


def release(version: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(version))[:2]))


def loaded(library: str) -> str:
    return str(getattr(sys.modules.get(library), "__version__", ""))


class Span(NamedTuple):
    """Releases of one library, both ends included."""

    library: str
    first: str = ""
    last: str = ""

    def holds(self) -> bool:
        """For the release that is imported."""
        return release(self.first) <= release(loaded(self.library)) <= release(self.last or "999")

    def or_untested(self) -> None:
        if not self.holds():
            raise Untested(f"not tested with {self.library} {loaded(self.library)}")

    def __str__(self) -> str:
        if self.first and self.last:
            return f"{self.library} {self.first} to {self.last}"
        return f"{self.library} up to {self.last}" if self.last else f"{self.library} from {self.first}"


# On older releases every patch stands aside. On newer ones, those that mirror upstream's logic do.
TESTED = {"torch": Span("torch", "2.8", "2.16"), "triton": Span("triton", "3.4", "3.9")}

# tests/core/test_versions.py has a probe for each of these.
SETTINGS_PER_CONTEXT = Span("torch", "2.12")
SETTINGS_PER_PROCESS = Span("torch", last="2.11")
SHARED_COMPILE_METRICS = Span("torch", last="2.10")
SHARED_FRAME_COUNT = Span("torch", "2.12", "2.14")
SHARED_TRACING_FLAGS = Span("torch", last="2.15")
RESET_FREES_WHAT_IS_IN_USE = Span("torch", last="2.15")
DEVICE_GUARD_DIES_WITH_THREAD = Span("torch", "2.10", "2.11")
CUDA_GRAPHS_ON_ONE_THREAD = Span("torch", last="2.12")
STASH_DROPS_A_REFERENCE = Span("torch", last="2.11")
ALLOCATOR_PER_CONTEXT = Span("triton", "3.5")
TIMES_A_LONE_CONFIG = Span("triton", last="3.7")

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


def is_too_old(library: str) -> bool:
    return library in TESTED and () < release(loaded(library)) < release(TESTED[library].first)


def allocator_keys(torch_version: str) -> set[str] | None:
    """None for a release that we have not read."""
    asked = release(torch_version)
    _, first, last = TESTED["torch"]
    if not release(first) <= asked <= release(last) or re.search(r"dev|a\d", torch_version):
        return None
    return {key for since, keys in ALLOCATOR_KEYS.items() if release(since) <= asked for key in keys.split()}
