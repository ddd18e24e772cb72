"""AUTOPATCH_RANKS=spmd: the first rank to publish a winner decides for all. Nobody waits for anybody."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from typing import Any

from autopatch.core import log, options, redact

from . import stores
from .launch import ChoiceKey, Fits, Items, Launch
from .pin_file import parse_items


def look_up(launch: Launch) -> int | None:
    """Return the index in `launch.valid` of the config that another rank has published, if any."""
    return _place(launch, None)


def publish(launch: Launch, config: Items) -> int | None:
    """Publish our winner. If another rank was first with another config, return that one's index."""
    return _place(launch, config)


def look_up_answer(choice: ChoiceKey, fits: Fits) -> Items | None:
    return _answer(choice, None, fits)


def publish_answer(choice: ChoiceKey, config: Items, fits: Fits) -> Items | None:
    return _answer(choice, config, fits)


def _place(launch: Launch, offer: Items | None) -> int | None:
    entry = _exchange((launch.kernel, launch.source, launch.grid, launch.key, launch.dtypes, launch.device), offer)
    if entry is None:
        return None
    if entry in (valid := list(map(_encode, launch.valid))):
        return valid.index(entry)
    if entry in map(_encode, launch.grid):
        log.suspect(
            f"another rank's winner for {launch.kernel} with key {redact.in_value(launch.key)} is ruled out by the "
            "kernel's pruning on this rank, which uses its own",
            topic=("pruned winner", launch.kernel),
        )
    elif connection := _connection():
        connection.give_up(f"its entry for {launch.kernel} is not a config of that kernel")
    return None


def _answer(choice: ChoiceKey, offer: Items | None, fits: Fits) -> Items | None:
    if (entry := _exchange((choice.id, choice.device), offer)) is None:
        return None
    config: Items = ()
    with suppress(ValueError, RecursionError):
        config = parse_items(json.loads(entry), "config")
    if config and fits(config):
        return config
    log.suspect(f"another rank's winner for {choice} does not fit on this rank, which uses its own", "misfit")
    return None


def _exchange(identity: Any, offer: Items | None) -> bytes | None:
    """The store's entry for this identity, unless it is our offer."""
    connection = _connection()
    if connection is None:
        return None
    key = "autopatch/1/" + hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    if offer is None:
        return connection.call(lambda store: store.get(key) if store.check([key]) else None)
    entry: bytes | None = connection.call(lambda store: store.compare_set(key, "", _encode(offer).decode()))
    return None if entry == _encode(offer) else entry


def _connection() -> stores.Connection | None:
    if options.current.rank_mode != "spmd":
        return None
    return stores.connection()


def _encode(config: Items) -> bytes:
    return json.dumps(dict(config)).encode()
