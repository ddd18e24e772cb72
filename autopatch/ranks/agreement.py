"""AUTOPATCH_RANKS=spmd: the first rank to publish a winner decides for all. Nobody waits for anybody."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any

from .. import options, problems
from ..kernels.launch import Launch, identify, plain
from . import stores


def look_up(launch: Launch) -> Any:
    """The config that another rank has published for this launch, or None."""
    return _ask(launch, lambda store, key: store.get(key) if store.check([key]) else None)


def publish(launch: Launch, config: Any) -> Any:
    """The config to launch with: this one, unless another rank was first."""
    winner = _ask(launch, lambda store, key: store.compare_set(key, "", _encode(config)))
    return config if winner is None else winner


def _ask(launch: Launch, question: Callable[[Any, str], bytes | None]) -> Any:
    connection = stores.connection() if options.current.rank_mode == "spmd" else None
    if connection is None:
        return None
    key = _store_key(launch)
    answer = connection.call(lambda store: question(store, key))
    if answer is None:
        return None
    # The answer is only ever compared, never decoded.
    for config in launch.valid_configs:
        if _encode(config).encode() == answer:
            return config
    if any(_encode(config).encode() == answer for config in launch.tuner.configs):
        problems.suspect(
            f"another rank's winner for {launch.kernel} with key {launch.key} is ruled out by the kernel's "
            "pruning on this rank, which uses its own",
            topic=("pruned winner", launch.kernel),
        )
    else:
        connection.give_up(f"its entry for {launch.kernel} is not a config of that kernel")
    return None


def _encode(config: Any) -> str:
    return json.dumps(dict(identify(config, [])))


def _store_key(launch: Launch) -> str:
    grid = [identify(config, []) for config in launch.tuner.configs]
    facts = launch.kernel, _source(launch.tuner), grid, launch.key, launch.dtypes, launch.device
    return "autopatch/1/" + hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _source(tuner: Any) -> Any:
    inner = tuner.fn
    while inner is not tuner.base_fn:
        if hasattr(type(inner), "cache_key"):
            return inner.cache_key  # covers the functions that the kernel calls
        inner = inner.fn
    code = tuner.base_fn.__code__  # Triton's interpreter has no such key
    constants = [constant for constant in code.co_consts if isinstance(constant, int | float | str)]
    return code.co_code.hex(), code.co_names, plain(constants)
