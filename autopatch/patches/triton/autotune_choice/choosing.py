"""Asks `pins/` which config a cold launch should use, and launches with the answer."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from autopatch import pins
from autopatch.core import events, versions
from autopatch.core.edits import Edits
from autopatch.core.steps import Step
from autopatch.patches.triton import describe, tuning_report
from autopatch.patches.triton.cold_launch import ColdLaunch
from autopatch.patches.triton.runs import is_foreign
from autopatch.patches.triton.state import launch_of, state_of
from autopatch.pins import decide
from autopatch.pins.launch import Launch

from . import foreign_runs


class _Question(NamedTuple):
    valid: list[Any]  # the configs that pruning has left, in the grid's order
    described: Launch


def ask(launch: ColdLaunch) -> Step | None:
    valid = describe.in_grid_order(launch.tuner, launch.prune())
    question = _Question(valid, describe.launch(launch.tuner, launch.arguments(), valid))
    launch.scope.values[_Question] = question
    choice = decide.choose(question.described)
    return None if choice is None else _launch_with(launch, question, choice)


def _launch_with(launch: ColdLaunch, question: _Question, choice: decide.Choice) -> Step:
    triton = sys.modules["triton"]
    errors = triton.runtime.errors
    cannot_run = errors.OutOfResources, errors.PTXASError, triton.compiler.errors.CompileTimeAssertionFailure
    configs = [question.valid[place] for place in choice.places]
    _reset_arguments(launch, question, configs[0])
    launch.scope.values[decide.Choice] = choice
    for config in configs:
        launch.tuner.cache[launch.key] = config
        if choice.how != "first":  # other threads must not use a first config until it is known to run
            launch.release_key()
        try:
            result = yield
        except BaseException as error:
            if choice.how == "first":
                launch.tuner.cache.pop(launch.key, None)
            if config is configs[-1] or not isinstance(error, cannot_run):  # those come before the kernel starts
                raise
        else:
            events.count(events.kernels, launch.name, **{choice.how: 1})
            tuning_report.note_winner(launch, config)
            return result


def share(edits: Edits, launch: ColdLaunch, from_disk: bool) -> None:
    tuner = launch.tuner
    question = launch.scope.values.get(_Question)
    if state_of(tuner).has_own_key:
        foreign_runs.report(tuner, edits, pins_hold=True)
    elif question is not None and launch.key in tuner.cache:
        place = decide.publish(question.described, describe.values([tuner.cache[launch.key]])[0])
        if place is not None:
            tuner.cache[launch.key] = question.valid[place]
        if from_disk and pins.asked_for(pins_too=False):
            _reset_arguments(launch, question, tuner.cache[launch.key])  # a process that replays it does too


def prune(edits: Edits, tuner: Any, /, kwargs: dict[str, Any]) -> Step:
    """A step of `Autotuner.prune_configs`, which is the first thing that any `run` calls when it misses."""
    launch = launch_of(tuner)
    values = {} if launch is None else launch.scope.values
    if decide.Choice in values and launch.key in tuner.cache:  # that `run` must have a key of its own
        state_of(tuner).has_own_key = True
        del tuner.cache[launch.key]
    configs = yield
    return foreign_runs.narrow(tuner, kwargs, list(configs), edits) if is_foreign(tuner) else configs


def _reset_arguments(launch: ColdLaunch, question: _Question, config: Any) -> None:
    """A timing ends by zeroing the `reset_to_zero` arguments. A first launch must not depend on who timed."""
    if len(question.valid) > 1 or versions.TIMES_A_LONE_CONFIG.holds():
        launch.tuner.pre_hook(launch.arguments() | config.all_kwargs(), reset_only=True)
