"""Parsing the variables."""

import os
import re

import pytest
from support import ROOT

from autopatch import AutopatchError
from autopatch.core import options
from autopatch.lifecycle import variables

pytestmark = pytest.mark.harmless


@pytest.mark.parametrize(
    ("variable", "text", "value"),
    [
        *(("AUTOPATCH_STRICT", text, True) for text in ("1", "true", "YES", " On ", '"true"', "1\r")),
        *(("AUTOPATCH_FAIL_ON_RECOMPILE_LIMIT_HIT", text, False) for text in ("0", "False", "no", "OFF")),
        *(("AUTOPATCH_RECOMPILE_LIMIT", text, None) for text in ("", "  ")),
        *(("AUTOPATCH_RECOMPILE_LIMIT", text, 1000) for text in ("1000", " 1_000\n", "+1000", "'1000'")),
        ("AUTOPATCH_AUTOTUNE_WAIT", ".5", 0.5),
        ("AUTOPATCH_SHARE", "ALL", "all"),
        ("AUTOPATCH_DISABLE", "compile-once , Autotune_Lock,", ("compile-once", "autotune-lock")),
        ("AUTOPATCH_PINS", "/a b.toml: ~/c.toml:", ("/a b.toml", os.path.expanduser("~/c.toml"))),
        ("AUTOPATCH_STORE", "tcp://node-1:29400/", "tcp://node-1:29400"),
        ("AUTOPATCH_STORE", "file:///a%20b", "file:///a b"),
        ("AUTOPATCH_REPORT", "0", None),
    ],
)
def test_values_as_people_type_them(variable, text, value):
    assert getattr(variables.parse({variable: text}), variable.removeprefix("AUTOPATCH_").lower()) == value


@pytest.mark.parametrize(
    ("variable", "text", "allowed"),
    [
        *(("AUTOPATCH_RECOMPILE_LIMIT", text, "whole number") for text in ("abc", "-1", "1.5", "1e3", "²")),
        *(("AUTOPATCH_AUTOTUNE_WAIT", text, "seconds") for text in ("nan", "-1", "5s")),
        *(("AUTOPATCH_STORE", text, "tcp://HOST:PORT") for text in ("/tmp/x", "tcp://host", "tcp://h:99999", "env://")),
        ("AUTOPATCH", "maybe", "yes/no"),
        ("AUTOPATCH_SHARE", "some", "main, all"),
        ("AUTOPATCH_WORLD_SIZE", "0", "1 or more"),
        ("AUTOPATCH_CONFIG", "os.environ=1", "MODULE one of dynamo"),
        ("AUTOPATCH_CONFIG", "dynamo.verbose", "MODULE.KEY=VALUE"),
    ],
)
def test_an_error_names_the_variable_the_value_and_what_is_allowed(variable, text, allowed):
    with pytest.raises(AutopatchError) as error:
        variables.parse({variable: text})
    assert str(error.value).startswith(f"{variable}={text!r} is not valid")
    assert allowed in str(error.value)


def first_column(page):
    return re.findall(r"^\| `([\w-]+)", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE)


def test_the_reference_lists_every_variable():
    assert [name for name in first_column("docs/reference.md") if name.isupper()] == list(options.VARIABLES)
