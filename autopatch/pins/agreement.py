"""AUTOPATCH_RANKS=spmd: the first rank to publish a winner decides for all. Nobody waits for anybody."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from typing import Any

from autopatch.core import log, options

from . import stores
from .launch import Fits, Items, Launch, Question
from .pin_file import parse_items


def look_up(launch: Launch) -> int | None:
    """The place in `launch.valid` of the config that another rank has published."""
    return _place(launch, None)


def publish(launch: Launch, config: Items) -> int | None:
    """The same, if another rank was first with another config."""
    return _place(launch, config)


def look_up_answer(question: Question, fits: Fits) -> Items | None:
    return _answer(question, None, fits)


def publish_answer(question: Question, config: Items, fits: Fits) -> Items | None:
    return _answer(question, config, fits)


def _place(launch: Launch, offer: Items | None) -> int | None:
    entry = _exchange((launch.kernel, launch.source, launch.grid, launch.key, launch.dtypes, launch.device), offer)
    if entry is None:
        return None
    if entry in (valid := list(map(_encode, launch.valid))):
        return valid.index(entry)
    if entry in map(_encode, launch.grid):
        log.suspect(
            f"another rank's winner for {launch.kernel} with key {launch.key} is ruled out by the kernel's "
            "pruning on this rank, which uses its own",
            topic=("pruned winner", launch.kernel),
        )
    elif connection := stores.connection():
        connection.give_up(f"its entry for {launch.kernel} is not a config of that kernel")
    return None


def _answer(question: Question, offer: Items | None, fits: Fits) -> Items | None:
    if (entry := _exchange((question.id, question.device), offer)) is None:
        return None
    config: Items = ()
    with suppress(ValueError, RecursionError):
        config = parse_items(json.loads(entry), "config")
    if config and fits(config):
        return config
    log.suspect(f"another rank's winner for {question} does not fit on this rank, which uses its own", "misfit")
    return None


def _exchange(facts: Any, offer: Items | None) -> bytes | None:
    """The store's entry for these facts, unless it is our offer."""
    connection = stores.connection() if options.current.rank_mode == "spmd" else None
    if connection is None:
        return None
    key = "autopatch/1/" + hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    if offer is None:
        return connection.call(lambda store: store.get(key) if store.check([key]) else None)
    entry: bytes | None = connection.call(lambda store: store.compare_set(key, "", _encode(offer).decode()))
    return None if entry == _encode(offer) else entry


def _encode(config: Items) -> bytes:
    return json.dumps(dict(config)).encode()
