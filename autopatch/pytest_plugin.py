"""`@pytest.mark.compile_budget`. pytest loads this file in every run, so it must import next to nothing."""

from __future__ import annotations

from typing import Any

import pytest

import autopatch

_HELP = "compile_budget(compiles=None, graph_breaks=None): fail if the test goes over, after torch.compiler.reset()"


def pytest_configure(config: Any) -> None:
    config.addinivalue_line("markers", _HELP)


@pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
def pytest_runtest_call(item: Any) -> None:
    """This is no hook wrapper, so a test without the marker does not even get another frame."""
    marker = item.get_closest_marker("compile_budget")
    if marker is None:
        return
    runtest = item.runtest

    def run_within_budget() -> None:
        __tracebackhide__ = True
        import torch

        item.runtest = runtest  # a plugin may run the test again
        torch.compiler.reset()
        with autopatch.budget(*marker.args, **marker.kwargs):
            runtest()

    item.runtest = run_within_budget
