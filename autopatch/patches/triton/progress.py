"""A long tuning says that it is still at work. Users take silence for a hang, and kill the job."""

from __future__ import annotations

import time

from autopatch.core import log

FIRST_AFTER = 10.0  # seconds
THEN_EVERY = 60.0


class Progress:
    def __init__(self, kernel: str) -> None:
        self.grid_size = 0
        self.timed = 0
        self.compiled = 0
        self._kernel = kernel
        self._began = time.monotonic()
        self._next_line = self._began + FIRST_AFTER

    def speak_if_due(self) -> None:
        now = time.monotonic()
        if now >= self._next_line:
            self._next_line = now + THEN_EVERY
            done = f"{self.timed} of {self.grid_size} configs timed"
            if self.compiled and not self.timed:
                done = f"{self.compiled} of {self.grid_size} configs compiled"
            log.logger.warning("autopatch: still tuning %s after %.0f s: %s", self._kernel, now - self._began, done)
