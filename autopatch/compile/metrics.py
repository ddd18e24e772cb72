"""Patch `compile-metrics`: each thread keeps its own compile metrics, as it does from torch 2.11.

A graph's first backward pass compiles it, outside dynamo's lock. If that overlaps another compile, both write
the same metrics, and torch raises.
"""

from __future__ import annotations

import threading
from typing import Any

from ..edits import Declined, Edits, NotNeeded, expect, expect_function


def apply(utils: Any, edits: Edits) -> None:
    if hasattr(utils, "_metrics_context_tls"):
        raise NotNeeded("compile metrics are per thread in this torch")
    expect(utils, "_METRICS_CONTEXT", "MetricsContext", "record_compilation_metrics")
    expect_function(utils, "get_metrics_context")
    if utils.get_metrics_context() is not utils._METRICS_CONTEXT:
        raise Declined("get_metrics_context does not return _METRICS_CONTEXT")

    class PerThreadMetrics(utils.MetricsContext, threading.local):  # type: ignore[misc]
        """Each thread that uses it runs `__init__` anew."""

    edits.set(utils, "_METRICS_CONTEXT", PerThreadMetrics(on_exit=utils.record_compilation_metrics))
