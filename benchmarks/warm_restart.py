"""From before `import torch` to a small transformer's first answer, with inductor's cache warm."""

import gc
import tempfile
import time
from statistics import median

from .measure import OURS, STOCK, call, show


def first_answer(contender, collects):
    if not collects:
        gc.disable()
    began = time.perf_counter()
    import torch

    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    with torch.no_grad():
        torch.compile(layer)(torch.ones(2, 16, 64))
    return time.perf_counter() - began


def main(pairs=15):
    with tempfile.TemporaryDirectory() as cache:

        def seconds(contender, collects):
            return call(first_answer, contender, collects, TORCHINDUCTOR_CACHE_DIR=cache)

        seconds(STOCK, True), seconds(OURS, True)
        # Whether one more full collection falls inside the run is partly luck, so only one of these has a target.
        for collects, target in ((False, 1.03), (True, None)):
            times = [(seconds(OURS, collects), seconds(STOCK, collects)) for _ in range(pairs)]
            note = f"stock: {median(stock for _, stock in times):.2f} s"
            what = f"a warm restart, with the garbage collector {'on' if collects else 'off'}"
            show(what, median(ours / stock for ours, stock in times), target, note)
