"""The `autopatch` command. It never imports torch."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from contextlib import suppress

from autopatch.core.about import __version__
from autopatch.core.errors import AutopatchError
from autopatch.core.log import printable
from autopatch.reports import gates

_CLOCK_SKEW = 300  # seconds, between the hosts of a job
GATE_FAILED = 3  # 1 is for a job that cannot be read or judged, and 2 for a wrong command line


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="autopatch", description="torch.compile and Triton, safe from threads.")
    parser.add_argument("--version", action="version", version=f"autopatch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check the installation, with live probes (the default)")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    pins = commands.add_parser("pins", help="work with pin files").add_subparsers(dest="action", required=True)
    check = pins.add_parser("check", help="validate pin files, alone and together")
    check.add_argument("files", nargs="+", metavar="FILE")
    report = commands.add_parser("report", help="sum up a job from the files of AUTOPATCH_REPORT")
    report.add_argument("files", nargs="+", metavar="PATH", help="a report, or a folder of them")
    report.add_argument(
        "--fail-on",
        type=_gates,
        default=[],
        action="extend",
        metavar=",".join(gates.NOUNS),
        help=f"exit with {GATE_FAILED} if the job had one of these",
    )
    report.add_argument("--ready-at", type=_time, metavar="UNIX_TIME", help="when the warm-up was over")
    report.add_argument("--json", action="store_true", help="print the answer as JSON")
    report.add_argument("--trace", metavar="FILE", help="also write the job's events in Chrome's trace format")
    words = sys.argv[1:] if argv is None else argv
    args = parser.parse_args(["doctor", *words] if words in ([], ["--json"]) else words)
    try:
        if args.command == "report":
            return _report(args.files, args.trace, args.fail_on, args.ready_at, as_json=args.json)
        return _doctor(as_json=args.json) if args.command == "doctor" else _check_pins(args.files)
    except AutopatchError as error:
        print("autopatch:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _gates(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    if not names or not set(names) <= set(gates.NOUNS):
        known = ", ".join(gates.NOUNS)
        raise argparse.ArgumentTypeError(f"expected any of {known}, separated by commas, but found {text!r}")
    return names


def _time(text: str) -> float:
    """A time that lies ahead, such as one in milliseconds, would let every stall pass."""
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) <= time.time() + _CLOCK_SKEW:
            return seconds
    raise argparse.ArgumentTypeError(f"expected a past time in seconds since 1970, as from `date +%s.%N`, not {text!r}")


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _doctor(*, as_json: bool) -> int:
    from autopatch.doctor import examine, render

    colour = render.wants_colour(sys.stdout)
    findings = examine.installation()
    if not as_json:
        _print(render.installation(findings, colour=colour))
    print("\nRunning probes with autopatch off and on...", file=sys.stderr, flush=True)
    findings_with_probes = examine.with_probes(findings)
    if as_json:
        _print(json.dumps(findings_with_probes, indent=2))
    else:
        _print(render.probes(findings_with_probes, len(findings["problems"]), colour=colour))
    return 0 if findings_with_probes["ok"] else 1


def _report(
    paths: list[str], trace_file: str | None, fail_on: list[str], ready_at: float | None, *, as_json: bool
) -> int:
    from autopatch.reports import job, job_table, trace

    evidence = gates.Evidence(list(dict.fromkeys(fail_on)))
    summary = job.summarise(paths, ready_at=ready_at, evidence=evidence if fail_on else None)
    if trace_file is not None:
        trace.write(trace_file, job.files_of(paths))
    _print(json.dumps(summary, indent=2) if as_json else job_table.render(summary))
    failures = list(evidence.failures(summary))
    for line in failures:
        print(f"autopatch: {line}", file=sys.stderr)
    if fail_on and (refusals := list(evidence.refusals(summary))):
        raise AutopatchError("\n".join(refusals))
    return GATE_FAILED if failures else 0


def _check_pins(paths: list[str]) -> int:
    from autopatch.pins import pin_file, pin_table

    loaded = {path: pin_file.load(path) for path in paths}
    pin_table.PinTable(pin for pins in loaded.values() for pin in pins)
    for path, pins in loaded.items():
        _print(f"{path}: valid, {len(pins)} pin{'' if len(pins) == 1 else 's'}")
    return 0
