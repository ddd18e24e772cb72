"""A string argument may be a request's text, so its value is in no log and no report."""

import contextlib
import json
import logging

import pytest
import torch
import triton
import triton.language as tl
from support import NOTHING_REPORTED, messages
from torch_support import fake_gpu, tuned

import autopatch

pytestmark = pytest.mark.on_stock(NOTHING_REPORTED)
X = torch.ones(2)
TEXTS = ["plum_otter", 'it\'s plum "otter" # x', "a\nplum\\", "é" * 3000 + " plum", "plum " * 3000]
USES = {
    "argument": (lambda x, value: x + len(value), lambda text: text),
    "bytes": (lambda x, value: x + len(value), str.encode),
    "in a list": (lambda x, value: x + len(value[0]), lambda text: [text]),
    "a key": (lambda x, value: x + sum(map(len, value)), lambda text: {text: 1}),
    "a tensor's key": (lambda x, value: x + value[next(iter(value))].sum(), lambda text: {text: X}),
}


def all_that_was_said(caplog):
    report = autopatch.report()
    assert report["events"][-1]["cause"]
    return json.dumps([report, messages(caplog)]).replace("test_no_user_text", "")


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("stance", ["default", "fail_on_recompile"])
def test_a_recompile_a_limit_hit_and_a_rejection(use, stance, caplog):
    caplog.set_level(logging.INFO, "autopatch")
    function, make = USES[use]
    torch._dynamo.config.recompile_limit = 2
    for text in TEXTS:
        torch.compiler.reset(), torch.compiler.set_stance("default")
        compiled = torch.compile(function, backend="eager", dynamic=False)
        compiled(X, make(text))
        torch.compiler.set_stance(stance)
        for x, other in ((X, text + "1"), (X, text + "2")):
            with contextlib.suppress(RuntimeError):
                compiled(x, make(other))
    assert "plum" not in all_that_was_said(caplog)


def test_a_size_under_a_string_key_and_a_failed_compile(caplog):
    compiled = torch.compile(USES["a tensor's key"][0], backend="eager")
    compiled(X, {"plum": X}), compiled(X, {"plum": torch.ones(3)})
    with pytest.raises(Exception, match="einsum"):
        torch.compile(lambda x, text: torch.einsum(text, x), backend="eager")(X, "plum")
    assert "plum" not in all_that_was_said(caplog)


def test_names_of_keywords_and_settings_stay():
    torch._dynamo.config.repro_after = "aot"
    compiled = torch.compile(lambda **options: next(iter(options.values())) + 1, backend="eager")
    compiled(mask=X), compiled(mask=torch.ones(3)), compiled(other=X)
    report = autopatch.report()
    assert ["mask" in event["cause"] for event in report["events"]] == [False, True, True]
    assert "aot" in [setting["value"] for setting in report["settings"]]


def store(out, mode: tl.constexpr):
    tl.store(out, 1.0)


@pytest.mark.slow
def test_a_tuning_key_and_a_constexpr(caplog):
    caplog.set_level(logging.INFO, "autopatch")
    fake_gpu()
    tuner, kernel = tuned(), triton.jit(store)
    for text in TEXTS[:2]:
        tuner.run(None, text), kernel[(1,)](X, text)
    assert "plum" not in all_that_was_said(caplog)
    assert len(autopatch.report()["winners"]) == 2
