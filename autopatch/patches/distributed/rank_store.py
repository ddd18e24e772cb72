"""Patch `rank-store`: rank 0 serves a tcp:// store from the start, since it may never run a kernel itself.

Upstream: nothing is wrong there.
Patch: start the server when `torch.distributed` is imported. No name of torch's changes.
Fallback: declines if torch has no TCPStore.
Remove when: never; it is a feature.
"""

from __future__ import annotations

from typing import Any

from autopatch.core import options
from autopatch.core.edits import Edits
from autopatch.core.shapes import expect
from autopatch.pins import stores


def apply(distributed: Any, edits: Edits) -> None:
    expect(distributed, "FileStore", "PrefixStore", "TCPStore")
    expect(distributed.distributed_c10d, "_get_default_store")
    edits.on_undo(stores.forget)
    if (options.current.store or "").startswith("tcp://"):
        stores.serve(distributed)
