"""Libraries that replace or override `Autotuner.run`."""

import pytest
import triton
from support import messages, restart, states
from torch_support import tuned

import autopatch

Autotuner = triton.runtime.Autotuner


def tunes_by_itself(self, *args, **kwargs):
    """With a key of its own, as GPTQModel's and FlagGems' have."""
    self.nargs = dict(zip(self.arg_names, args, strict=False))
    if (key := f"n={self.nargs['n']}") not in self.cache:
        self.cache[key] = min(self.prune_configs(kwargs), key=lambda c: self._bench(*args, config=c, **kwargs))
    return self.fn.run(*args, **kwargs, **self.cache[key].all_kwargs())


def takes_the_first(self, *args, **kwargs):
    return self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())


def kernel_with(run, way, **variables):
    if way == "replaced first":
        autopatch.uninstall()
        Autotuner.run = run
    restart(**variables)
    kernel = tuned()
    if way == "overridden":
        kernel.__class__ = type("Library", (Autotuner,), {"run": run})
    elif way == "replaced":
        Autotuner.run = run
    return kernel


@pytest.mark.parametrize("way", ["replaced", "overridden", "replaced first"])
def test_a_pin_holds_where_the_library_prunes(way, caplog):
    kernel = kernel_with(tunes_by_itself, way, AUTOPATCH_STRICT=1)
    autopatch.pin(kernel, B=64)
    assert [kernel[(1,)](None, n) for n in (1, 1, 2)] == [64] * 3
    assert states()["autotune-choice"] == "applied"
    assert messages(caplog) == []


@pytest.mark.parametrize("way", ["replaced", "overridden"])
def test_a_pin_that_cannot_hold_is_reported(way, caplog):
    kernel = kernel_with(takes_the_first, way)
    assert kernel[(1,)](None, 1) == 16
    assert messages(caplog) == []
    autopatch.pin(kernel, B=64)
    assert [kernel[(1,)](None, 1) for _ in range(2)] == [16, 16]
    assert states()["autotune-choice"] == "bypassed"
    assert ["takes_the_first chooses the configs" in message for message in messages(caplog)] == [True]


@pytest.mark.parametrize("way", ["replaced", "overridden", "replaced first"])
def test_recording_that_cannot_hold_raises_if_strict(way, tmp_path):
    kernel = kernel_with(tunes_by_itself, way, AUTOPATCH_STRICT=1, AUTOPATCH_RECORD=tmp_path / "pins")
    with pytest.raises(autopatch.AutopatchError, match="ignoring AUTOPATCH_RECORD"):
        kernel[(1,)](None, 1)


def test_an_override_that_calls_ours_is_not_reported(caplog):
    kernel = kernel_with(
        lambda *args, **kwargs: Autotuner.run(*args, **kwargs), "overridden", AUTOPATCH_UNPINNED="first"
    )
    assert kernel[(1,)](None, 1) == 16
    assert messages(caplog) == []
    assert "bypassed" not in states().values()
