"""Times each config briefly, and then the leaders again.

The leaders' launches are interleaved, so that all see the same clocks and temperature.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from autopatch.core import log
from autopatch.core.steps import Step

_FIRST_LAUNCHES = 5  # timed, of each config
# We flush the L2 cache twice before each launch. That keeps the GPU busy until the launch arrives, or else a short
# kernel's time would be Python's. A smaller buffer than stock's needs more flushes for that.
_FLUSHES = 2
_MOST_FLUSHES = 6
_STOCKS_BUFFER = 256 * 2**20  # bytes
_MOST_LEADERS = 8
_LEADERS_WITHIN = 1.25  # of the fastest launch so far
_FEWEST_ROUNDS = 15
_MOST_ROUNDS = 50
# Milliseconds of GPU time. Two are for each config in the grid, as stock's time is.
_WARM_UP_PER_CONFIG = 1.0
_FINAL_PER_CONFIG = 5.0
_STOCKS_WARM_UP = 25.0
_STOCKS_TIMING = 100.0


class _Candidate(NamedTuple):
    launch: Callable[[], None]
    quantiles: Any
    times: list[float]  # of its first launches
    result: list[float]  # the very list that Triton keeps as this config's timing
    step: float  # one launch with its flushes of the L2 cache


class QuickTiming:
    """The timing of one grid."""

    def __init__(self, tuner: Any, grid_size: int) -> None:
        self.tuner = tuner
        self._driver = sys.modules["triton"].runtime.driver.active
        self._device = self._driver.get_device_interface()
        self._grid_size = grid_size
        self._configs_left = grid_size
        self._candidates: list[_Candidate] = []
        self._l2_cache: Any = None
        self._flushes = _FLUSHES
        self._next_step: Callable[..., Any] | None = None

    def time_config(self) -> Step:
        """A step of `Autotuner._bench`. After the last config, correct the leaders' results in place."""
        self._next_step = self._time_briefly
        result = yield
        self._configs_left -= 1
        if not self._configs_left and self._candidates:
            self._next_step = lambda launch, quantiles: self._time_leaders()
            self.tuner.do_bench(tuple, quantiles=None)  # through fla's wrapper too, which cleans up after launches
        return result

    def take_step(self) -> Callable[..., Any] | None:
        """Return what to run in the place of `triton.testing.do_bench`, or None for a call that a hook makes."""
        step = self._next_step
        self._next_step = None
        return step

    def _time_briefly(self, launch: Callable[[], None], quantiles: Any) -> list[float]:
        launch()  # loads the kernel, or raises
        if self._l2_cache is None:
            self._l2_cache = self._make_buffer()
            self._warm_up(launch)
        (times,), total = self._time([launch], _FIRST_LAUNCHES)
        result = _summarize(times, quantiles)
        self._candidates.append(_Candidate(launch, quantiles, times, result, total / _FIRST_LAUNCHES))
        return result

    def _make_buffer(self) -> Any:
        """Make the buffer that we write to flush the L2 cache. Stock's takes 256 MB, which may not be free."""
        torch = sys.modules.get("torch")
        out_of_memory = () if torch is None else torch.OutOfMemoryError
        with suppress(out_of_memory):  # type: ignore[arg-type]
            return self._driver.get_empty_cache_for_benchmark()
        return self._make_smaller_buffer(torch)

    def _make_smaller_buffer(self, torch: Any) -> Any:
        size = _STOCKS_BUFFER
        while True:
            size //= 2
            try:
                buffer = torch.empty(size // 4, dtype=torch.int, device=self._driver.get_active_torch_device())
                break
            except torch.OutOfMemoryError:
                if size < 2**16:
                    raise
        log.warn_once(
            f"the GPU has too little free memory to flush its L2 cache between timings ({_STOCKS_BUFFER >> 20} MB), "
            "so Triton's autotuner may choose a slower config. Warm up before you give all memory to a cache."
        )
        self._flushes = min(_FLUSHES * _STOCKS_BUFFER // size, _MOST_FLUSHES)
        return buffer

    def _warm_up(self, launch: Callable[[], None]) -> None:
        """The GPU may have been idle, with its clocks down."""
        _, step = self._time([launch], 1)
        milliseconds = min(_WARM_UP_PER_CONFIG * self._grid_size, _STOCKS_WARM_UP)
        for _ in range(int(milliseconds / step) - 1):
            self._driver.clear_cache(self._l2_cache)
            launch()

    def _time_leaders(self) -> None:
        # By the fastest launch, since a delay on the CPU can only make one look slower.
        ranked = sorted(self._candidates, key=lambda candidate: min(candidate.times))
        leaders = [one for one in ranked[:_MOST_LEADERS] if min(one.times) <= _LEADERS_WITHIN * min(ranked[0].times)]
        others = ranked[len(leaders) :]
        while True:
            if len(leaders) > 1:
                times, _ = self._time([leader.launch for leader in leaders], self._rounds(leaders))
                for leader, own_times in zip(leaders, times, strict=True):
                    leader.result[:] = _summarize(own_times, leader.quantiles)
            # The GPU may have slowed down since the others were timed. Those that would now win are timed again too.
            best = min(leader.result[0] for leader in leaders)
            rivals = [other for other in others if other.result[0] < best]
            if not rivals:
                break
            leaders += rivals
            others = [other for other in others if other.result[0] >= best]
        self._candidates.clear()
        self._l2_cache = None

    def _rounds(self, leaders: list[_Candidate]) -> int:
        """Return how often to time each leader. It is never more often than stock would."""
        affordable = _FINAL_PER_CONFIG * self._grid_size / sum(leader.step for leader in leaders)
        wanted = min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)
        return max(1, int(min(wanted, _STOCKS_TIMING / leaders[0].step)))

    def _time(self, launches: list[Callable[[], None]], rounds: int) -> tuple[list[list[float]], float]:
        """Return each launch's times, and the total with the flushes."""
        # An event's place in the queue adds up to 1 µs, in a fixed cycle. So no launch may keep its place in a round.
        sample = random.Random(0).sample
        order = [index for _ in range(rounds) for index in sample(range(len(launches)), len(launches))]
        first = self._event()
        events = []
        first.record()
        for index in order:
            start = self._event()
            end = self._event()
            for _ in range(self._flushes):
                self._driver.clear_cache(self._l2_cache)
            start.record()
            launches[index]()
            end.record()
            events.append((start, end))
        self._device.synchronize()
        times: list[list[float]] = [[] for _ in launches]
        for index, (start, end) in zip(order, events, strict=True):
            times[index].append(start.elapsed_time(end))
        return times, max(first.elapsed_time(end), 0.001)

    def _event(self) -> Any:
        return self._device.Event(enable_timing=True)


def _summarize(times: list[float], quantiles: Any) -> list[float]:
    return list(sys.modules["triton"].testing._summarize_statistics(times, quantiles, "median"))
