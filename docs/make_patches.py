"""Writes docs/patches.md from the catalog: `python docs/make_patches.py`. A test checks that it is current."""

from pathlib import Path

from autopatch.lifecycle.catalog import HELPERS, LAUNCHES, PATCHES

GROUPS = {HELPERS: "helpers", LAUNCHES: "launches"}


def names(text):
    for group, word in GROUPS.items():
        text = text.replace(group, word)
    return ", ".join(name if name in GROUPS.values() else f"`{name}`" for name in text.split(", ") if name) or "Nothing"


def needed(patch):
    return "with AUTOPATCH_ENABLE" if patch.is_opt_in else patch.needed or "everywhere"


def page():
    rows = (f"| `{p.name}` | {p.purpose} | {needed(p)} | {names(p.changes)} |" for p in PATCHES)
    groups = (f"- {word}: " + ", ".join(f"`{name}`" for name in group.split(", ")) for group, word in GROUPS.items())
    lines = [
        "# Patches\n",
        "<!-- Made from autopatch/lifecycle/catalog.py by docs/make_patches.py. -->\n",
        "`AUTOPATCH_DISABLE=name` leaves a patch out. The doctor shows each one's [state](api.md#patch-states).\n",
        "| Patch | Purpose | Needed | What it changes |\n| --- | --- | --- | --- |",
        *rows,
        "\nPatches that change the same name share one wrapper. Two sets of names recur:\n",
        *groups,
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("patches.md").write_text(page())
