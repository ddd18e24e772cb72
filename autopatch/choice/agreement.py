"""AUTOPATCH_RANKS=spmd: the first rank to publish a winner decides for all. Nobody waits for anybody."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any

from ..core import options, problems, stores
from .launch import Items, Launch


def look_up(launch: Launch) -> int | None:
    """The place in `launch.valid` of the config that another rank has published."""
    return _ask(launch, lambda store, key: store.get(key) if store.check([key]) else None)


def publish(launch: Launch, config: Items) -> int | None:
    """The same, if another rank was first with another config."""

    def offer(store: Any, key: str) -> bytes | None:
        answer: bytes = store.compare_set(key, "", _encode(config).decode())
        return None if answer == _encode(config) else answer

    return _ask(launch, offer)


def _ask(launch: Launch, question: Callable[[Any, str], bytes | None]) -> int | None:
    connection = stores.connection() if options.current.rank_mode == "spmd" else None
    if connection is None:
        return None
    facts = launch.kernel, launch.source, launch.grid, launch.key, launch.dtypes, launch.device
    key = "autopatch/1/" + hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    answer = connection.call(lambda store: question(store, key))
    if answer is None:
        return None
    # The answer is only ever compared, never decoded.
    if answer in (valid := list(map(_encode, launch.valid))):
        return valid.index(answer)
    if answer in map(_encode, launch.grid):
        problems.suspect(
            f"another rank's winner for {launch.kernel} with key {launch.key} is ruled out by the kernel's "
            "pruning on this rank, which uses its own",
            topic=("pruned winner", launch.kernel),
        )
    else:
        connection.give_up(f"its entry for {launch.kernel} is not a config of that kernel")
    return None


def _encode(config: Items) -> bytes:
    return json.dumps(dict(config)).encode()
