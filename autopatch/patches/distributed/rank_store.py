"""Patch `rank-store`: rank 0 serves a tcp:// store from the start, since it may never run a kernel itself."""

from __future__ import annotations

from typing import Any

from autopatch.core import options
from autopatch.core.edits import Edits, NotNeeded, expect
from autopatch.pins import stores


def apply(distributed: Any, edits: Edits) -> None:
    if options.current.rank_mode != "spmd":
        raise NotNeeded("AUTOPATCH_RANKS is not spmd")
    expect(distributed, "FileStore", "PrefixStore", "TCPStore")
    expect(distributed.distributed_c10d, "_get_default_store")
    edits.on_undo(stores.forget)
    if (options.current.store or "").startswith("tcp://"):
        stores.serve(distributed)
