"""The steps of a cold launch that belong to patches. As they stand here, each does what stock Triton does.

cold_launch.py calls them in order. A patch puts its own function in the place of its step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def wait_for_key(launch: Any) -> None:
    """`autotune-lock` waits for a thread that is tuning the same key."""


waits_for_other_tunings = False  # `autotune-lock` keeps timings on one device apart


def ask_pins(launch: Any) -> Callable[[], Any] | None:
    """If `autotune-choice` knows the config, it returns a function that launches the kernel with it."""
    return None


def compile_grid(launch: Any, configs: Any, time_it: Callable[[], None]) -> None:
    """`parallel-compile` compiles the configs ahead of their timing."""
    time_it()


def time_grid(launch: Any, configs: Any, benchmark: Callable[[], None]) -> None:
    """`quick-timing` shortens Triton's default benchmarker."""
    benchmark()


def share_winner(launch: Any, *, from_disk: bool) -> None:
    """`autotune-choice` records the winner, and exchanges it for that of a rank which was first."""
