"""From the guards that failed and the keys that changed to what to do. tests/reports/test_advice.py follows each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from autopatch.core.event_types import labelled

_MODE = re.compile(r"GLOBAL_STATE changed:.*(grad_mode|autocast)|dispatch key set mismatch")
_SIZE = re.compile(r"(size|stride) mismatch|\.size\(\)\[|\.shape\[")
_SIZE_ONE = re.compile(r"size mismatch.*(expected 1,|actual 1\b)|\b2 <= \S+\.size\(\)")
_FEWEST_CHANGES = 3  # of a kernel's key, before that looks like a habit


def for_job(job: dict[str, Any]) -> list[dict[str, str]]:
    late = job["late_variables"]
    pairs = [
        *((name_of(row), text) for row in job["recompiles"] for text in _for_function(row)),
        *((row["kernel"], text) for row in job["retunings"] for text in _for_kernel(row)),
        *((row["kernel"], text) for row in job["specializations"] for text in _for_specialization(row)),
        *((row["name"], _for_setting(row)) for row in job["unseen_settings"]),
        *((name, "It was set after torch was imported, which is too late. Set it before.") for name in late),
    ]
    return [{"about": about, "advice": text} for about, text in pairs]


def name_of(row: dict[str, Any]) -> str:
    """A function under the names that its user knows."""
    labels = row["labels"]
    more = f" and {len(labels) - 4} more" if len(labels) > 4 else ""
    return labelled(", ".join(labels[:4]) + more, row["function"])


def is_shared_by_layers(row: dict[str, Any]) -> bool:
    """Whether many layers of one class use up the function's limit. A higher limit would only add more graphs."""
    return _is_shared(row) and len(row["labels"]) == 1


def _is_shared(row: dict[str, Any]) -> bool:
    guards = [cause["guard"] for cause in row["causes"]]
    return row["modules"] > 1 and any(not _MODE.search(guard) and not _SIZE.search(guard) for guard in guards)


def _for_function(row: dict[str, Any]) -> Iterator[str]:
    row = row | {"causes": [cause for cause in row["causes"] if cause["stalls"]]}
    guards = [cause["guard"] for cause in row["causes"]]
    sizes = [guard for guard in guards if _SIZE.search(guard)]
    if is_shared_by_layers(row):
        yield (
            f"{row['modules']} modules of this class share one function, and so one limit. "
            "If they are layers of one model, compile the whole model instead of each layer."
        )
    elif _is_shared(row):
        yield (
            f"{row['modules']} different modules share this function, and so one limit. "
            "Set the recompile limit to the number of modules times the variants that each needs."
        )
    # One thread that switches between training and validation needs both variants, and no advice.
    if any(cause["across_threads"] and _MODE.search(cause["guard"]) for cause in row["causes"]):
        yield (
            "Two threads called it with different grad, inference or autocast modes. Those modes are per thread, "
            "so enter them in the function that serves a request, and warm up through that function."
        )
    if any(map(_SIZE_ONE.search, sizes)):
        yield (
            "torch compiles separately for a size of 1. "
            "Warm up with 1 and with a larger size, and then call autopatch.mark_ready()."
        )
    if any(not _SIZE_ONE.search(guard) for guard in sizes):
        yield "A size varies. Compile with dynamic=True, or warm up with each size."


def _for_kernel(row: dict[str, Any]) -> Iterator[str]:
    for argument, count in row["stalls"].items():
        if count >= _FEWEST_CHANGES and argument != "dtypes":
            yield (
                f"It was tuned again {count} times for a new {argument}. Take {argument} out of the kernel's `key`, "
                f"or put an argument there that gets triton.next_power_of_2({argument})."
            )
            return


def _for_specialization(row: dict[str, Any]) -> Iterator[str]:
    name = row["argument"]
    if row["change"] == "constexpr" and row["stalls"] >= _FEWEST_CHANGES:
        yield (
            f"It compiled again {row['stalls']} times for a new value of the constexpr {name}. Make {name} an ordinary "
            f"argument and name it in do_not_specialize, or pass triton.next_power_of_2({name})."
        )
    elif row["change"] == "integer" and row["stalls"]:
        yield (
            f"Triton compiles separately for {name} = 1 and for multiples of 16. "
            f'Decorate the kernel with @triton.jit(do_not_specialize=["{name}"]).'
        )
    elif row["change"] == "alignment" and row["stalls"]:
        yield (
            f"The address of {name} is not always a multiple of 16, as after slicing. "
            f'Decorate the kernel with @triton.jit(do_not_specialize_on_alignment=["{name}"]).'
        )
    elif row["change"] == "dtype" and row["stalls"]:
        yield f"The dtype of {name} varies. Warm up with each, and then call autopatch.mark_ready()."


def _for_setting(row: dict[str, Any]) -> str:
    return (
        f"{row['origin']} set it to {row['value']!r}, but thread {row['thread']} compiled with {row['read']!r}. "
        "Assign it on the main thread, or set AUTOPATCH_SHARE=all."
    )
