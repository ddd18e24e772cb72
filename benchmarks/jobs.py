"""What a job of many processes pays: starting a worker, recording many pins, and reading many reports."""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from .measure import OURS, call, serve, show, show_all, side_by_side

METHODS = ("spawn", "forkserver")


def starts(contender):
    import torch

    def start(method):
        (child := multiprocessing.get_context(method).Process(target=int)).start()
        child.join()

    torch._dynamo.config.recompile_limit, torch._inductor.config.max_autotune = 84, True
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
    start("forkserver")
    serve({f"start and join, {method}": partial(nullcontext, partial(start, method)) for method in METHODS})


def record_pins(contender, count):
    from autopatch.pins import record
    from autopatch.pins.pin_file import Pin

    config = ("R0_BLOCK", 1024), ("XBLOCK", 1), ("num_stages", 1), ("num_warps", 8)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        for number in range(count):
            record.add(f"{folder}/pins", Pin("triton_red_fused_sum", config, device="NVIDIA H100", id=f"{number:024x}"))
        return time.perf_counter() - began


def one_report(contender):
    import torch

    import autopatch

    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    return autopatch.report()


def read_reports():
    report = call(one_report, OURS)
    kernel = {"tuned": 1, "pinned": 0, "adopted": 0, "first": 0, "tuning_seconds": 0.5}
    report["functions"] = [report["functions"][0] | {"function": f"f{number}"} for number in range(100)]
    report["kernels"] = [kernel | {"kernel": f"k{number}"} for number in range(200)]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{rank}.json") for rank in range(1024)]
        for rank, file in enumerate(files):
            winners = [{"kernel": f"k{n}", "key": "(1,)", "config": f"B={(rank + n) % 3}"} for n in range(200)]
            file.write_text(json.dumps(report | {"rank": rank, "winners": winners}, indent=2))
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "autopatch", "report", *files], check=True, stdout=subprocess.DEVNULL)
        ours, began = time.perf_counter() - began, time.perf_counter()
        for file in files:
            json.loads(file.read_bytes())
        show("1,024 reports, against parsing them", ours / (time.perf_counter() - began), note=f"{ours:.1f} s")


def main():
    show_all(side_by_side(starts, [OURS], rounds=100), {f"start and join, {method}": 1.02 for method in METHODS})
    few, many = (call(record_pins, OURS, count) for count in (1000, 10_000))
    show("recording 10,000 pins, against 1,000", many / few, 10, f"{many:.1f} against {few:.1f} s")
    read_reports()
