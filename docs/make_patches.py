"""Writes docs/patches.md: `python docs/make_patches.py`. A test checks that it is current.

The names come from what each patch really changes. A run sees one release of torch, so it keeps the rows of patches
that this release does not need. To renew those, run it on an older release with their names as arguments.
"""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

import autopatch
from autopatch.core import edits
from autopatch.lifecycle import registry
from autopatch.lifecycle.catalog import PATCHES
from autopatch.patches.dynamo import duplicate_entries

PAGE = Path(__file__).with_name("patches.md")


def name_of(owner, attribute):
    if isinstance(owner, ModuleType):
        return f"{owner.__name__.rpartition('.')[2]}.{attribute}"
    return f"{getattr(owner, '__name__', type(owner).__name__)}.{attribute}"


def own_names(patch_edits):
    theirs = [
        change for change in patch_edits.changed if not getattr(change[0], "__name__", "").startswith("autopatch")
    ]
    return {f"`{name_of(*change)}`" for change in theirs if "autopatch" not in change[1]}


def use_what_is_wrapped_late():
    """Some groundwork is laid only when a program first needs it."""
    import torch

    def open_a_block():
        for stance in ("fail_on_recompile", "eager_on_recompile"):
            with torch.compiler.set_stance(stance):
                pass

    ThreadPoolExecutor(1).submit(open_a_block).result()
    for name in ("compile-once", "fx-turns"):
        duplicate_entries.prepare(registry.changes()[name])


def observe():
    """What each patch changes, and each piece of groundwork, once every module and mode is there."""
    for module in ("torch._dynamo", *(stage.modules[0] for patch in PATCHES for stage in patch.stages)):
        with suppress(ImportError):
            import_module(module)
    found = {}
    for mode in ("spmd", "mpmd"):
        autopatch.uninstall()
        os.environ.update(AUTOPATCH_RANKS=mode, AUTOPATCH_RANK="0", AUTOPATCH_ENABLE="keep-random-streams")
        os.environ.update(AUTOPATCH_CONFIG="dynamo.recompile_limit=8")
        autopatch.install()
        use_what_is_wrapped_late()
        applied = {patch.name for patch in autopatch.status() if patch.state == "applied"}
        groundwork = {shared: key[0].__name__.replace("_", " ") for key, (shared, _) in edits._groundwork.items()}
        for patch_edits, name in [
            *((e, n) for n, e in registry.changes().items() if n in applied),
            *groundwork.items(),
        ]:
            uses = {f"*{groundwork[shared]}*" for shared in patch_edits.groundwork}
            found[name] = ", ".join([*sorted(own_names(patch_edits)), *sorted(uses)]) or "Nothing"
    return found


def on_the_page():
    rows = [line.strip("| ").split(" | ") for line in PAGE.read_text().splitlines() if re.match(r"\| [`*]", line)]
    return {row[0].strip("`*"): row[-1] for row in rows}


def needed(patch):
    where = "with AUTOPATCH_ENABLE" if patch.is_opt_in else patch.needed or "everywhere"
    return f"{where}, on tested releases" if patch.tested_only else where


def page(changes):
    names = [patch.name for patch in PATCHES]
    lines = [
        "# Patches\n",
        "<!-- Made by docs/make_patches.py. -->\n",
        "`AUTOPATCH_DISABLE=name` leaves a patch out. `autopatch doctor` shows each one's state.",
        "A patch's code is the file or folder of that name under `autopatch/patches/`.",
        "The last column has the names as they are in the newest torch or Triton that needs the patch.\n",
        "| Patch | Purpose | Needed | What it changes |\n| --- | --- | --- | --- |",
        *(f"| `{p.name}` | {p.purpose} | {needed(p)} | {changes.get(p.name, 'Nothing')} |" for p in PATCHES),
        "\nA name in italics is groundwork that patches share. It stays only as long as one of them is on.\n",
        "| Groundwork | What it changes |\n| --- | --- |",
        *(f"| *{name}* | {changes[name]} |" for name in sorted(changes) if name not in names),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    seen = {name: text for name, text in observe().items() if name in sys.argv[1:] or not sys.argv[1:]}
    PAGE.write_text(page(on_the_page() | seen))
