"""Decides which config runs, through decide.py. A pin is a saved choice of config, which replaces the timing.

This file only tells whether the user has asked for any of that. The rest loads if so.
"""

from __future__ import annotations

from autopatch.core import options

exist = False  # a file or a call has given a pin
cover_inductor = False  # a pin file has pins for inductor's choices


def asked_for(*, pins_too: bool = True) -> list[str]:
    """The modes that are on. With none, there is no need to describe a launch."""
    chosen = options.current
    modes = []
    if pins_too and exist:
        modes.append("pins")
    if chosen.unpinned == "first" or (pins_too and chosen.unpinned == "error"):
        modes.append(f"AUTOPATCH_UNPINNED={chosen.unpinned}")
    if chosen.record:
        modes.append("AUTOPATCH_RECORD")
    if chosen.rank_mode == "spmd":
        modes.append("AUTOPATCH_RANKS=spmd")
    return modes


def reach_inductor() -> bool:
    return bool(cover_inductor or asked_for(pins_too=False) or options.current.unpinned == "error")
