"""A launch-bound GPT-2 under mode="reduce-overhead": from one thread, from a pool of eight, and behind HTTP."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .measure import OURS, STOCK, call, serve, show_all, side_by_side
from .warm_model import fill_caches, gpt2

NO_GRAPHS = "no CUDA graphs"


def one_thread(contender, name="reduce-overhead GPT-2, one thread"):
    import torch

    model, ids = gpt2(mode="reduce-overhead"), torch.ones(1, 16, dtype=torch.long, device="cuda")
    for _ in range(4):
        model(ids)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ by more than the contenders do
    serve({name: lambda: nullcontext(lambda: model(ids)[0, 0, 0].item())})


def lone_worker(contender):
    """Stock stays on the main thread, where it copies nothing."""
    if contender == STOCK:
        return one_thread(contender, "reduce-overhead GPT-2, a lone worker")
    return ThreadPoolExecutor(1).submit(one_thread, contender, "reduce-overhead GPT-2, a lone worker").result()


def eight_threads(contender):
    """Stock gets the hand-written remedy: warmed on the main thread, and one lock around the call and a clone."""
    import torch

    def answer(_):
        if contender != STOCK:
            return model(ids)[0, 0, 0].item()
        with lock:
            output = model(ids).clone()
        return output[0, 0, 0].item()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200, str(answer(None)))
            self.end_headers()

        def log_message(self, *args):
            pass

    def ask(_):
        (connection := HTTPConnection(*server.server_address)).request("GET", "/")
        assert float(connection.getresponse().reason) == expected

    model = gpt2(mode="default" if contender == NO_GRAPHS else "reduce-overhead")
    ids, lock, pool = torch.ones(1, 16, dtype=torch.long, device="cuda"), threading.Lock(), ThreadPoolExecutor(8)
    expected = [answer(None) for _ in range(4)][-1]
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    serve(
        {
            "100 requests, pool of eight": lambda: nullcontext(lambda: list(pool.map(answer, range(100)))),
            "100 requests over HTTP, eight clients": lambda: nullcontext(lambda: list(pool.map(ask, range(100)))),
        }
    )


def alone():
    call(fill_caches, STOCK, "reduce-overhead")
    results = side_by_side(one_thread, [OURS], processes=3, rounds=70)
    show_all(results, dict.fromkeys(results, 1.01))


def on_a_worker():
    call(fill_caches, STOCK, "reduce-overhead")
    results = side_by_side(lone_worker, [OURS], processes=3, rounds=70)
    show_all(results, dict.fromkeys(results, 1.03))


def crowded():
    results = side_by_side(eight_threads, [OURS, NO_GRAPHS], processes=1, rounds=7)
    show_all(results, dict.fromkeys(results, 1))


def main():
    alone(), on_a_worker(), crowded()
