"""Patch `export-load`: `torch.export.load` works from several threads.

Upstream: the deserializer is kept in a global, so loads that overlap raise "_CURRENT_DESERIALIZER is already set".
Patch: one thread at a time deserializes a graph. Reading the files and the weights still overlaps.
Fallback: declines if `deserialize` is missing. After the deadline, the loads overlap as on stock.
Remove when: the deserializer is per thread.
"""

from __future__ import annotations

from typing import Any

from autopatch.core import locks
from autopatch.core.edits import Edits
from autopatch.core.locks import Activity, Lock, locked
from autopatch.core.shapes import expect
from autopatch.core.steps import Step

_LOADING = Activity("load of an exported program", lambda holder: locks.LONG_WAIT, "One of the two may fail.")
_lock = Lock()


def apply(serialize: Any, edits: Edits) -> None:
    expect(serialize, "_CURRENT_DESERIALIZER")
    edits.wrap(serialize, "GraphModuleDeserializer.deserialize", _deserialize_alone)


def _deserialize_alone(*args: Any, **kwargs: Any) -> Step:
    return locked(_lock, _LOADING)
