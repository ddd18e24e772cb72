"""Runs PyTorch's or Triton's own test files with autopatch off and on, and prints the tests whose outcomes differ.

    python tests/compare_upstream.py ../pytorch/test/fx ../triton/python/test/unit/runtime/test_autotuner.py

The files need not be of the installed release: a test that fails both times is no difference.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def outcomes(file, switch, timeout):
    """By test. Empty if the run crashed or timed out."""
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        caches = {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor", "TRITON_CACHE_DIR": f"{scratch}/triton"}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={results}", file.name]
        with suppress(subprocess.TimeoutExpired):
            environment = os.environ | caches | {"AUTOPATCH": switch}
            subprocess.run(command, cwd=file.parent, env=environment, capture_output=True, timeout=timeout)
        cases = ElementTree.parse(results).iter("testcase") if results.exists() else ()
        return {
            f"{case.get('classname')}::{case.get('name')}": next(
                (OUTCOMES[part.tag] for part in case if part.tag in OUTCOMES), "passed"
            )
            for case in cases
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path, help="test files, or folders of them")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for one run of one file")
    arguments = parser.parse_args()
    if missing := [path for path in arguments.paths if not path.exists()]:
        parser.error(f"{missing[0]} does not exist")
    files = [
        file for path in arguments.paths for file in (sorted(path.rglob("test_*.py")) if path.is_dir() else [path])
    ]
    totals = Counter()
    for file in files:
        with ThreadPoolExecutor(2) as pool:
            off, on = pool.map(outcomes, [file.resolve()] * 2, "01", [arguments.timeout] * 2)
        if not off and not on:
            print(f"{file}: no result either way", flush=True)
        for name in sorted(off.keys() | on.keys()):
            if off.get(name) != on.get(name):
                print(f"{file}: {name}: {off.get(name, 'no result')} off, {on.get(name, 'no result')} on", flush=True)
            totals[off[name] if off.get(name) == on.get(name) else "differ"] += 1
    same = ", ".join(f"{totals[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
    print(f"{totals.total()} tests: {same} both ways; {totals['differ']} differ")
    return bool(totals["differ"] or not totals)


if __name__ == "__main__":
    sys.exit(main())
