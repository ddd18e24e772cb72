"""AUTOPATCH_ONLY, and names with wildcards."""

import pytest
from support import messages, restart, states

from autopatch.lifecycle.catalog import NAMES

BASIC = {"own-frames", "deferred-errors", "untested-warning"}
SETTINGS = {name for name in NAMES if name.startswith("settings-")}


def chosen(**variables):
    restart(**{f"AUTOPATCH_{name.upper()}": value for name, value in variables.items()})
    return {name for name, state in states().items() if state != "disabled"} - BASIC


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"only": "core"}, SETTINGS | {"triton-allocator", "autotune-lock"}),
        ({"only": " Compile_Once, *-cache-io,"}, {"compile-once", "triton-cache-io", "inductor-cache-io"}),
        ({"only": "autotune-fast-path"}, {"autotune-fast-path", "autotune-lock"}),
        ({"only": "cudagraph-reuse"}, {name for name in NAMES if name.startswith("cudagraph-")}),
        ({"only": "core", "disable": "settings-*"}, {"triton-allocator", "autotune-lock"}),
        ({"only": "keep-*"}, {"keep-global-state"}),
        ({"only": "keep-random-streams"}, {"keep-random-streams"}),
        ({"only": "fork-guard", "enable": "keep-random-streams"}, {"fork-guard", "keep-random-streams"}),
    ],
)
def test_only_the_named_patches_and_what_they_need(variables, expected, caplog):
    assert chosen(**variables) == expected
    assert messages(caplog) == []


def test_core_can_be_disabled():
    assert not chosen(disable="core") & {*SETTINGS, "autotune-lock", "autotune-fast-path"}
    assert states()["compile-once"] == "applied"


def test_a_name_that_fits_no_patch_is_a_warning(caplog):
    assert chosen(only="cor,x*,fork-guard") == {"fork-guard"}
    assert ["Did you mean core?" in message for message in messages(caplog)] == [True, False]


def test_a_mode_whose_patch_is_not_named_is_a_warning(caplog):
    chosen(only="fork-guard", recompile_limit=3)
    assert ["settings-env stands aside" in message for message in messages(caplog)] == [True]
