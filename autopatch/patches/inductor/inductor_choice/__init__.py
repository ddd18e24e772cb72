"""Patch `inductor-choice`: pins, recording and agreement decide inductor's choices.

Upstream: inductor times a kernel's configs at its first launch, and the winner changes the order of additions.
Patch: `run` calls `autotune_to_one_config` for a kernel with several launchers, so an undecided kernel is left with at
least two, and is decided there. timings.py has the choices that shape a graph, and cached_graphs.py their cache.
Fallback: stands aside with a warning on an untested release, and declines if one of those steps has changed shape.
Remove when: never; it is a feature.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.scopes import scope_value
from autopatch.core.shapes import expect
from autopatch.core.steps import Args, Kwargs, Step, answer
from autopatch.patches.inductor import inductor_autotune_lock, tuning_events
from autopatch.patches.inductor.kernel_names import IS_CANDIDATE, is_from_cache, is_refined, values_of
from autopatch.patches.triton import describe
from autopatch.pins.launch import Items

from . import cached_graphs as cached_graphs  # the catalog names the functions of these three modules
from . import choices
from . import timings as timings
from . import uncovered as uncovered
from .choices import GRID

_MODULE = "torch._inductor.runtime.triton_heuristics"
_decided: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # each tuner's launcher


def apply(heuristics: Any, edits: Edits) -> None:
    expect(heuristics, "config_to_dict", "config_from_dict", "check_max_block")
    expect(heuristics.CachingAutotuner, "_precompile_config", "reset_to_zero_args", "coordinate_descent_tuning")

    def decide(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
        _decide(autotune.__wrapped__, tuner, args, kwargs)
        return answer(None)

    edits.wrap(heuristics, "check_autotune_cache", _keep_grid)
    edits.wrap(heuristics, "CachingAutotuner.precompile", _precompile)
    autotune = edits.wrap(heuristics, "CachingAutotuner.autotune_to_one_config", decide)
    edits.share(inductor_autotune_lock.tuning_steps, heuristics)


def _keep_grid(configs: Any, filename: Any, inductor_meta: Any, *args: Any, **kwargs: Any) -> Step:
    """Store the whole grid with the kernel, so that it comes back from inductor's compile workers and caches."""
    inductor_meta.setdefault(GRID, list(map(sys.modules[_MODULE].config_to_dict, configs)))
    narrowed, *rest = yield
    # When it tunes a combo kernel's parts, inductor takes a lone config for the winner without asking us.
    config = sys.modules["torch._inductor.config"]
    tunes_parts = config.combo_kernels and getattr(config, "combo_kernel_compile_time_autotune", False)
    return configs if tunes_parts else narrowed, *rest


def _precompile(tuner: Any, /, *args: Any, **kwargs: Any) -> Step:
    yield
    if tuner in _decided:  # another graph has the same kernel
        _keep(tuner, _decided[tuner])
    elif len(tuner.launchers) == 1 and _is_open(tuner):
        tuner.launchers = tuner.launchers * 2


def _decide(autotune_to_one_config: Any, tuner: Any, args: Args, kwargs: Kwargs) -> None:
    grid = _grid(tuner)
    # Other threads launch whatever lone launcher they find, so none may be seen before the decision.
    trial = object.__new__(type(tuner))
    vars(trial).update(vars(tuner), launchers=list(dict.fromkeys(tuner.launchers)))
    tuning_events.counted_elsewhere.update((tuner, trial))
    built: dict[Items, Any] = {}

    def fits(config: Items) -> bool:
        if config not in built:
            built[config] = _launcher(trial, config, grid)
        return built[config] is not None

    def tune() -> Items:
        if len(trial.launchers) > 1:
            autotune_to_one_config(trial, *args, **kwargs)
        for wanted, done, refine in (
            ("combo_tuning_groups", "found_by_combo_autotune", "_combo_sequential_autotune"),
            ("coordinate_descent_tuning", "found_by_coordesc", "coordinate_descent_tuning"),
        ):
            if trial.inductor_meta.get(wanted) and not getattr(trial.launchers[0].config, done, False):
                trial.launchers = [getattr(trial, refine)(trial.launchers[0], *args, **kwargs)]
        return own()

    def own() -> Items:
        config = values_of(trial.launchers[0].config)
        built[config] = trial.launchers[0]
        return config

    def first() -> Items:
        return next(filter(fits, [*_torchs_pick(trial, grid), *grid]), None) or own()

    winner = choices.decided(choices.about_kernel(tuner), fits, tune, first, shapes_graph=False)
    trial.reset_to_zero_args(*args, **kwargs)  # as a timing ends. A first launch must not depend on who timed
    # Or `run` would go on to refine it.
    built[winner].config.found_by_coordesc = True
    built[winner].config.found_by_combo_autotune = True
    _close_losers(trial, built[winner], [*tuner.launchers, *trial.launchers, *built.values()])
    _keep(trial, built[winner])
    if not scope_value(IS_CANDIDATE):
        _decided[tuner] = built[winner]
    vars(tuner).update(vars(trial))


def _is_open(tuner: Any) -> bool:
    """Whether timing decides this kernel's config, now or in the run that filled the cache."""
    return _grid(tuner) != [values_of(tuner.launchers[0].config)] or is_from_cache(tuner) or is_refined(tuner)


def _grid(tuner: Any) -> list[Items]:
    meta = tuner.inductor_meta
    to_dict = sys.modules[_MODULE].config_to_dict
    if GRID not in meta:  # it was built where autopatch is not loaded
        source = tuner._reload_kernel().inductor_meta if getattr(tuner, "_reload_kernel", None) else {}
        meta[GRID] = source.get(GRID) or [to_dict(launcher.config) for launcher in tuner.launchers]
    unused = {"XBLOCK"} - set(tuner.fn.arg_names)  # inductor drops it after it has asked the cache
    return [describe.items({name: config[name] for name in config.keys() - unused}) for config in meta[GRID]]


def _torchs_pick(tuner: Any, grid: list[Items]) -> list[Items]:
    """Return the config that torch's deterministic mode takes for a reduction. The grid's first may be far slower."""
    heuristics = sys.modules[_MODULE]
    pick = getattr(heuristics, "filter_reduction_configs_for_determinism", None)  # from torch 2.10
    if pick is None or "REDUCTION" not in tuner.heuristic_type.name or not all("XBLOCK" in dict(c) for c in grid):
        return []
    return list(map(values_of, pick({"deterministic": True}, [heuristics.config_from_dict(dict(c)) for c in grid])))


def _launcher(tuner: Any, config: Items, grid: list[Items]) -> Any:
    """Return a launcher for this config, or None if the kernel cannot run with it."""
    heuristics = sys.modules[_MODULE]
    for launcher in tuner.launchers:
        if values_of(launcher.config) == config:
            return launcher
    if config in grid:
        values = {name: tuner.inductor_meta[GRID][grid.index(config)][name] for name, _ in config}
    elif tuner.custom_kernel or _shape(config) != _shape(grid[0]):
        return None
    else:  # coordinate descent and the scaling of blocks leave the grid
        values = dict(config)
    if tuner.fn.fn is None:  # a worker compiled it
        tuner.fn = tuner._reload_kernel().fn
    try:
        if config not in grid:
            # The code leaves out masks that no block up to this size needs.
            heuristics.check_max_block({name: value for name, value in config if name.endswith("BLOCK")})
        return tuner._precompile_config(heuristics.config_from_dict(values)).make_launcher()
    except Exception:
        # A pin or a peer can name any values, which the compiler or the driver may refuse. The caller reports that.
        # The kernel has compiled with another config, so Triton has hashed it and keeps nothing from this attempt.
        return None


def _shape(config: Items) -> list[tuple[str, type]]:
    return [(name, type(value)) for name, value in config]


def _close_losers(tuner: Any, winner: Any, launchers: list[Any]) -> None:
    """Unload the losers now, as inductor does from torch 2.13. A later garbage collection could end a graph capture."""
    if hasattr(tuner, "_release_static_launchers_except"):
        tuner.launchers = [one for one in launchers if one is not None and one.cache_hash != winner.cache_hash]
        tuner._release_static_launchers_except(winner)


def _keep(tuner: Any, launcher: Any) -> None:
    # With as many results as launchers, inductor does not make the launchers again.
    own = [result for result in tuner.compile_results if result.config is launcher.config]
    tuner.compile_results = (own or tuner.compile_results)[:1]
    tuner.launchers = [launcher]
