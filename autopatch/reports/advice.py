"""What to do about a job's stalls. Each piece of advice has a test that follows it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from autopatch.core.event_types import labelled

from .causes import Causes
from .function_advice import NO_REMEDY, Remedies

_FEWEST_CHANGES = 3  # of a kernel's key or constexpr, before that looks like a habit
_TOO_LATE = "It was set after torch was imported, which is too late. Set it before."


def for_job(summary: dict[str, Any], causes: Causes, remedies: Remedies) -> list[dict[str, str]]:
    pairs = [
        *remedies.advice,
        *((kernel, text) for kernel, counts in causes.avoidable_tunings.items() for text in _for_tunings(counts)),
        *((key[0], text) for key, count in causes.avoidable_compiles.items() for text in _for_kernel(*key[1:], count)),
    ]
    advised = {name for name, _ in pairs}
    pairs += [(name, _for_other_stall(event)) for name, event in causes.stalled.items() if name not in advised]
    pairs += [(row["name"], _for_setting(row)) for row in summary["unseen_settings"]]
    pairs += [(name, _TOO_LATE) for name in summary["late_variables"]]
    return [
        {"about": name_of({"function": name, "labels": list(causes.labels.get(name, ()))}), "advice": text}
        for name, text in pairs
    ]


def name_of(row: dict[str, Any]) -> str:
    """A function under the names that its user knows."""
    labels = row["labels"]
    more = f" and {len(labels) - 4} more" if len(labels) > 4 else ""
    return labelled(", ".join(labels[:4]) + more, row["function"])


def _for_tunings(counts: Counter[str]) -> Iterator[str]:
    for argument, count in counts.most_common():
        if count >= _FEWEST_CHANGES and argument != "dtypes":
            yield (
                f"It was tuned again {count} times for a new {argument}. Take {argument} out of the kernel's `key`, "
                f"or put an extra argument there that gets triton.next_power_of_2({argument})."
            )
            return


def _for_kernel(change: str, name: str, count: int) -> Iterator[str]:
    if change == "constexpr" and count >= _FEWEST_CHANGES:
        yield (
            f"It compiled again {count} times for a new value of the constexpr {name}. Make {name} an ordinary "
            "argument and name it in do_not_specialize. If it must stay a constexpr, warm up with each value."
        )
    elif change == "integer" and count:
        yield (
            f"Triton compiles separately for {name} = 1 and for multiples of 16. "
            f'Decorate the kernel with @triton.jit(do_not_specialize=["{name}"]).'
        )
    elif change == "alignment" and count:
        yield (
            f"The address of {name} is not always a multiple of 16, as after slicing. "
            f'Decorate the kernel with @triton.jit(do_not_specialize_on_alignment=["{name}"]).'
        )


def _for_other_stall(event: dict[str, Any]) -> str:
    if event["kind"] != "compile" and event.get("outcome") not in (None, "failed", "interrupted"):
        return f"The warm-up lacks this launch: {event['cause']}. Add it before autopatch.mark_ready()."
    return NO_REMEDY.format(" ".join(event["cause"].split()))


def _for_setting(row: dict[str, Any]) -> str:
    return (
        f"{row['origin']} set it to {row['value']!r}, but thread {row['thread']} compiled with {row['read']!r}. "
        "Assign it on the main thread, or set AUTOPATCH_SHARE=all."
    )
