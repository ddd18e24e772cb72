"""For each operation that we wrap, on success and on error: whatever stock frees is freed with us, and as soon."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from simulated_device import graphed
from support import fork, on_thread, restart
from torch._dynamo import config
from torch.fx.experimental.proxy_tensor import make_fx
from torch_support import Backend, Timer, fake_gpu, new_function, tuned

import autopatch

pytestmark = [pytest.mark.harmless, pytest.mark.slow]


class Owner:
    """Of a tensor. Its methods are the user's code in each operation, and raise if it `fails`."""

    def __init__(self, fails):
        self.tensor, self.fails = torch.ones(128), fails

    def step(self, value=None, *args, **kwargs):
        if self.fails:
            raise ZeroDivisionError
        return value

    def backend(self, graph, inputs):
        return self.step(graph.forward)


def compile_with_its_backend(owner):
    try:
        torch.compile(new_function(), backend=owner.backend)(owner.tensor)
    finally:
        torch.compiler.reset()


def export_by_dynamo(owner):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return self.owner.step(super().forward(x))

    (model := Model(128, 1)).owner = owner
    try:
        torch._dynamo.export(model)(owner.tensor)
    finally:
        torch.compiler.reset()


def warm_call(owner):
    owner.step(WARM(owner.tensor))


def symbolic_trace(owner):
    torch.fx.symbolic_trace(lambda x: owner.step(x))


def trace_with_tensors(owner):
    make_fx(lambda x: owner.step(x + 1))(owner.tensor)


def config_patch(owner):
    with config.patch(repro_level=owner):
        owner.step()


def assignment_on_a_worker(owner):
    on_thread(lambda: owner.step(setattr(config, "repro_level", owner)))


def pool_task(owner):
    with config.patch(verbose=True):
        POOL.submit(owner.step, owner.tensor).exception()
    POOL.submit(int).result()


def thread(owner):
    threading.excepthook = lambda _: None
    with config.patch(verbose=True):
        (worker := threading.Thread(target=owner.step, args=[owner.tensor])).start()
        worker.join()


def stance_block(owner):
    def in_block():
        with torch.compiler.set_stance("default", force_backend=owner.backend):
            owner.step()

    on_thread(in_block)


def cold_launch(owner):
    KERNEL.run(owner, object())


def warm_launch(owner):
    KERNEL.run(Owner(False), 1), KERNEL.run(owner, 1)


def fill(out, B: tl.constexpr):
    tl.static_assert(B != 1)
    tl.store(out + tl.arange(0, B), 1.0)


def real_kernel(owner, blocks):
    configs = [triton.Config({"B": block}) for block in blocks[: 2 + owner.fails]]
    triton.autotune(configs, [], do_bench=Timer())(triton.jit(fill))[(1,)](owner.tensor)


def config_that_fails_an_assertion(owner):
    real_kernel(owner, (16, 32, 1))


def config_that_does_not_compile(owner):
    real_kernel(owner, (16, 32, 24))


def cuda_graph(owner):
    model = graphed(lambda x: owner.step(x + 1))
    on_thread(lambda: [model(owner.tensor).sum() for _ in range(1)])


OPERATIONS = [compile_with_its_backend, export_by_dynamo, warm_call, symbolic_trace, trace_with_tensors, config_patch]
OPERATIONS += [assignment_on_a_worker, pool_task, thread, stance_block, cold_launch, warm_launch]
OPERATIONS += [config_that_fails_an_assertion, config_that_does_not_compile, cuda_graph]
WARM = POOL = KERNEL = None
WHEN = ["at once", "at a collection", "never"]


def when_freed(operation, fails):
    global WARM, POOL, KERNEL
    WARM, POOL = torch.compile(new_function(), backend="eager"), ThreadPoolExecutor(1)
    KERNEL = tuned(lambda x, n, B: x.step(B))
    fake_gpu(), WARM(torch.ones(128))
    for _ in ("the first time imports", "this one counts"):
        gc.collect(), gc.disable()
        tensor = weakref.ref((owner := Owner(fails)).tensor)
        with contextlib.suppress(Exception):
            operation(owner)
        del owner
        for other in threading.enumerate():
            if other.daemon:
                other.join(1)
    if tensor() is None:
        return "at once"
    gc.collect(), gc.collect()
    return "never" if tensor() is not None else "at a collection"


@pytest.mark.parametrize("fails", [False, True], ids=["success", "error"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_what_stock_frees_is_freed(operation, fails, tmp_path):
    restart(TRITON_CACHE_DIR=tmp_path / "ours", AUTOPATCH_COMPILE_THREADS=2)
    ours = fork(when_freed, operation, fails)()
    restart(TRITON_CACHE_DIR=tmp_path / "stock"), autopatch.uninstall()
    assert WHEN.index(ours) <= WHEN.index(stock := fork(when_freed, operation, fails)()), f"{ours}; stock {stock}"


def test_a_config_that_is_out_of_resources_keeps_no_tensor():
    def too_large(owner):
        triton.runtime.driver.active.utils.get_device_properties = lambda device: {"max_shared_mem": -1}
        real_kernel(owner, (16, 32))

    assert when_freed(too_large, False) == "at once"


@pytest.mark.harmless
def test_a_reset_frees_the_backends_while_an_idle_worker_lives_on():
    pool, function, backends = ThreadPoolExecutor(1), new_function(), []
    for _ in range(3):
        backends.append(weakref.ref(backend := Backend()))
        pool.submit(torch.compile(function, backend=backend), torch.ones(1)).result()
        del backend
        pool.submit(int).result(), torch.compiler.reset(), gc.collect()
    assert [reference() for reference in backends[:2]] == [None, None]
    assert torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__) == []
