"""AUTOPATCH_REPORT: prints or writes the report when the process ends."""

from __future__ import annotations

import atexit
import json
import multiprocessing.util
import os
import sys
import time

from ..core import options, problems
from . import registry, report

_OWNER = "_AUTOPATCH_REPORT_PID"  # the first process to report; all that inherit this are its children
_started = time.time()
_written_by = 0


def arrange() -> None:
    os.environ.setdefault(_OWNER, str(os.getpid()))
    atexit.register(_write)
    # A forked child of multiprocessing leaves without running atexit.
    multiprocessing.util.register_after_fork(_write, _at_worker_exit)
    if multiprocessing.parent_process() is not None:
        _at_worker_exit(None)


def _at_worker_exit(_: object) -> None:
    multiprocessing.util.Finalize(None, _write, exitpriority=0)


def _write() -> None:
    global _written_by
    destination = options.current.report
    if not destination or _written_by == os.getpid():
        return
    _written_by = os.getpid()
    facts = report.build(registry.statuses())
    idle = not (facts["functions"] or facts["kernels"])
    if idle and (os.environ.get(_OWNER) != str(os.getpid()) or multiprocessing.parent_process() is not None):
        return
    if destination == options.STDERR:
        print(report.summary(facts), file=sys.stderr, flush=True)
        return
    path = destination.replace("{pid}", str(facts["pid"])).replace("{rank}", str(facts["rank"] or 0))
    if idle and os.path.isfile(path) and os.path.getmtime(path) > _started:
        return  # a launcher must not overwrite what its rank has just written
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w", encoding="utf-8") as out:
            out.write(json.dumps(facts, indent=2) + "\n")
    except OSError as error:
        problems.warn_once(f"AUTOPATCH_REPORT: cannot write {path}: {error.strerror}")
