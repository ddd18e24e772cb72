"""First launches on a GPU with empty caches, and whether compiles in the background change a tuning's winner."""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

from .measure import OURS, STOCK, call, result_of, show, start

ASYNC = "AsyncCompileMode"


@triton.jit
def matmul(a, b, c, n, SALT: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, steps = (
        tl.program_id(0) * M + tl.arange(0, M),
        tl.program_id(1) * N + tl.arange(0, N),
        tl.arange(0, K),
    )
    total = tl.full((M, N), SALT, tl.float32)
    for k in range(0, n, K):
        left = tl.load(a + rows[:, None] * n + k + steps[None, :])
        total += tl.dot(left, tl.load(b + (k + steps[:, None]) * n + columns[None, :]))
    tl.store(c + rows[:, None] * n + columns[None, :], total.to(tl.float16))


def new_kernel(salt, n=1024):
    """A launch of a 12-config kernel that shares no compiled code with another salt's."""
    blocks = [{"M": m, "N": size, "K": k} for m in (64, 128) for size in (32, 64, 128) for k in (32, 64)]
    kernel = triton.autotune(list(map(triton.Config, blocks)), key=["n"])(matmul)
    a, b, c = torch.ones(3, n, n, dtype=torch.float16, device="cuda")
    kernel.launch = lambda: kernel[lambda meta: (n // meta["M"], n // meta["N"])](a, b, c, n, salt)
    kernel.only_compile = lambda: kernel.warmup(a, b, c, n, salt, grid=(1,))
    return kernel


def first_launches(contender, threads):
    kernels = [new_kernel(salt) for salt in range(threads)]
    torch.cuda.synchronize()
    begin = time.perf_counter()
    if contender == ASYNC:
        with ThreadPoolExecutor(16) as pool, triton.AsyncCompileMode(pool):
            kernels[0].only_compile()
    list(ThreadPoolExecutor(threads).map(lambda kernel: kernel.launch(), kernels))
    torch.cuda.synchronize()
    return time.perf_counter() - begin


def count_compiles(contender, begin):
    def counted(*args, **kwargs):
        compiles.append(None)
        return make_cubin(*args, **kwargs)

    compiles, make_cubin, CUDABackend.make_cubin = [], CUDABackend.make_cubin, counted
    kernel = new_kernel(0)
    triton.runtime.driver.active.get_current_device()
    time.sleep(max(0, begin - time.time()))  # ranks reach a kernel together
    kernel.launch()
    return len(compiles)


def winners(contender, n, rounds=5):
    """Each tuning's winner, as its time over the best config's, both by the quiet tunings."""

    def tune():
        kernel.cache.clear()
        kernel.launch()
        return [timing[0] for timing in kernel.configs_timings.values()]

    def compile_until_done():
        for salt in range(n, 2 * n):
            if not done.is_set():
                new_kernel(salt, 128).only_compile()

    kernel, done = new_kernel(0, n), threading.Event()
    quiet = [tune() for _ in range(rounds)]
    (background := threading.Thread(target=compile_until_done)).start()
    busy = [tune() for _ in range(rounds)]
    done.set()
    background.join()
    truth = [median(times) for times in zip(*quiet, strict=True)]
    return [[round(truth[times.index(min(times))] / min(truth), 3) for times in side] for side in (quiet, busy)]


def cold(function, contender, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        return call(function, contender, *arguments, TRITON_CACHE_DIR=cache)


def first_launch():
    """Beside what Triton offers: compiling ahead on a pool, and its result cache, which helps from the second start."""
    stock = [cold(first_launches, STOCK, 1) for _ in range(2)]
    for contender, target in ((OURS, 0.15), (ASYNC, None)):
        times = [cold(first_launches, contender, 1) for _ in range(2)]
        note = f"{median(times):.2f} against {median(stock):.2f} s"
        show(f"first launch, one kernel, 12 configs: {contender}", median(times) / median(stock), target, note)
    with tempfile.TemporaryDirectory() as cache:
        call(first_launches, OURS, 1, TRITON_CACHE_DIR=cache, TRITON_CACHE_AUTOTUNING=1)
        stock, ours, cached = (
            call(first_launches, contender, 1, TRITON_CACHE_DIR=cache, TRITON_CACHE_AUTOTUNING=caches)
            for contender, caches in ((STOCK, 0), (OURS, 0), (STOCK, 1))
        )
    for contender, seconds in ((OURS, ours), ("cache_results", cached)):
        show(f"second start, binaries warm: {contender}", seconds / stock, note=f"{seconds:.2f} against {stock:.2f} s")


def eight_threads():
    pairs = [[cold(first_launches, contender, 8) for contender in (OURS, STOCK)] for _ in range(3)]
    ours, stock = map(median, zip(*pairs, strict=True))
    show("first launch, eight threads, eight kernels", ours / stock, 0.4, f"{ours:.1f} against {stock:.1f} s")


def ranks():
    for contender, target in ((OURS, 2), (STOCK, None)):
        with tempfile.TemporaryDirectory() as cache:
            job = {"TRITON_CACHE_DIR": cache, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}
            begin = time.time() + 9
            children = [start(count_compiles, contender, begin, RANK=rank, **job) for rank in range(4)]
            show(f"compiles by four ranks to one rank's: {contender}", sum(map(result_of, children)) / 12, target)


def disturbance():
    """At this size the kernel takes less time than its launch, which is when delays matter most."""
    quiet, busy = cold(winners, OURS, 256)
    show("winners beside compiles to quiet ones, worst", max(busy) / max(quiet), 1.02, f"{busy} against {quiet}")
    show("winners beside compiles to quiet ones, mean", sum(busy) / sum(quiet), 1.02)


def main():
    first_launch(), eight_threads(), ranks(), disturbance()
