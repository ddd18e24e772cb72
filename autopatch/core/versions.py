"""Which releases of torch and Triton we have tested, and which of them have each fault."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from . import options


def release(version: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(version))[:2]))


def loaded(library: str) -> str:
    """Return the imported version. It is empty for a module that only shares its name, or is lazy and not loaded."""
    is_genuine = library in sys.modules and f"{library}._C" in sys.modules
    return str(getattr(sys.modules[library], "__version__", "")) if is_genuine else ""


class Span(NamedTuple):
    """Releases of one library, both ends included."""

    library: str
    first: str = ""
    last: str = ""

    def holds(self) -> bool:
        """Whether the release that is imported lies in this span."""
        return release(self.first) <= release(loaded(self.library)) <= release(self.last or "999")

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

# These faults are crashes and races in native code, which no probe can force.
RESET_FREES_BACKENDS = Span("torch", last="2.8")
AMD_COMPILES_RACE = Span("triton", last="3.8")


def is_trusted(library: str) -> bool:
    """Whether patches that mirror upstream's logic may apply to the release that is imported."""
    return library not in TESTED or TESTED[library].holds() or options.current.untested == "apply"


def is_too_old(library: str) -> bool:
    return not is_trusted(library) and () < release(loaded(library)) < release(TESTED[library].first)
