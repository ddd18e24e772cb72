"""The `autopatch` command. It never imports torch."""

from __future__ import annotations

import argparse
import json
import sys

from autopatch.core.about import __version__
from autopatch.core.errors import AutopatchError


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
    report.add_argument("files", nargs="+", metavar="FILE")
    report.add_argument("--json", action="store_true", help="print the answer as JSON")
    report.add_argument("--trace", metavar="FILE", help="also write the job's events in Chrome's trace format")
    words = sys.argv[1:] if argv is None else argv
    args = parser.parse_args(["doctor", *words] if words in ([], ["--json"]) else words)
    try:
        if args.command == "report":
            return _report(args.files, args.trace, as_json=args.json)
        return _doctor(as_json=args.json) if args.command == "doctor" else _check_pins(args.files)
    except AutopatchError as error:
        from .core.log import printable

        print("autopatch:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _doctor(*, as_json: bool) -> int:
    from autopatch.doctor.examine import examine
    from autopatch.doctor.render import render, wants_colour

    live = sys.stderr.isatty()

    def progress(done: int, total: int) -> None:
        if live:
            print(f"\rRunning probes with autopatch off and on... {done}/{total}", end="", file=sys.stderr, flush=True)

    print("Running probes with autopatch off and on...", end="" if live else "\n", file=sys.stderr, flush=True)
    findings = examine(progress)
    if live:
        print("\r" + " " * 60 + "\r", end="", file=sys.stderr, flush=True)
    print(json.dumps(findings, indent=2) if as_json else render(findings, colour=wants_colour(sys.stdout)))
    return 0 if findings["ok"] else 1


def _report(paths: list[str], trace_file: str | None, *, as_json: bool) -> int:
    from autopatch.reports import job, job_table, trace

    summary = job.summarise(paths)
    if trace_file is not None:
        trace.write(trace_file, job.without_repeats(paths))
    print(json.dumps(summary, indent=2) if as_json else job_table.render(summary))
    return 0


def _check_pins(paths: list[str]) -> int:
    from autopatch.pins import pin_file, pin_table

    loaded = {path: pin_file.load(path) for path in paths}
    pin_table.PinTable(pin for pins in loaded.values() for pin in pins)
    for path, pins in loaded.items():
        print(f"{path}: valid, {len(pins)} pin{'' if len(pins) == 1 else 's'}")
    return 0
