"""Patch `compile-metrics`: a graph's first backward pass can overlap other compiles.

Upstream: that pass compiles outside dynamo's lock. Two compiles then write the same metrics, and torch raises.
Patch: each compile keeps its own metrics, as each thread does from torch 2.11.
Fallback: declines if `get_metrics_context` does not return the global that we know.
Remove when: torch 2.10 is no longer supported.
"""

from __future__ import annotations

from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.errors import Declined
from autopatch.core.helpers import follow_helpers
from autopatch.core.scopes import Scope, own_scopes, scope_value
from autopatch.core.shapes import expect, expect_function


class _MetricsOfThisCompile:
    def __init__(self, utils: Any) -> None:
        self._utils = utils
        self._idle = utils._METRICS_CONTEXT

    def __getattr__(self, name: str) -> Any:
        return getattr(scope_value(self, self._idle), name)

    def __enter__(self) -> Any:
        metrics = scope_value(self) or self._utils.MetricsContext(on_exit=self._utils.record_compilation_metrics)
        Scope({self: metrics}).open()
        return metrics.__enter__()

    def __exit__(self, *exception: object) -> Any:
        scope = next(scope for scope in own_scopes() if self in scope.values)
        try:
            return scope.values[self].__exit__(*exception)
        finally:
            scope.close()


def apply(utils: Any, edits: Edits) -> None:
    expect(utils, "_METRICS_CONTEXT", "MetricsContext", "record_compilation_metrics")
    if expect_function(utils, "get_metrics_context")() is not utils._METRICS_CONTEXT:
        raise Declined("get_metrics_context does not return _METRICS_CONTEXT")
    follow_helpers(edits)
    edits.set(utils, "_METRICS_CONTEXT", _MetricsOfThisCompile(utils))
