"""Each function is a program that works on stock, and prints what it finds."""

import atexit
import copy
import dataclasses
import functools
import inspect
import io
import multiprocessing.pool
import os
import pickle
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import sample_kernels
import torch
import torch._inductor.compile_fx
import torch.utils.checkpoint
import triton
from support import fork, on_thread
from torch import fx, nn
from torch._dynamo import config
from torch.fx.experimental.proxy_tensor import make_fx
from torch_support import TORCH, TRITON, Backend, Timer, fake_gpu, new_function, tuned

X = torch.ones(2, 4)
PROGRAMS = {}


def programs():
    torch.compile(new_function(), backend="aot_eager")(X)  # pays for torch's lazy imports once
    return PROGRAMS


def program(function):
    PROGRAMS[function.__name__] = function


def in_pool(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def through_queue():
    """To a thread that is running already, and that nothing ties to the caller."""
    atexit.register((pool := multiprocessing.pool.ThreadPool(1)).close)
    return pool.apply


def with_each_helper(function, helpers=("thread", "pool")):
    makers = {"thread": lambda: on_thread, "pool": lambda: in_pool, "queue": through_queue}
    for name in helpers:
        PROGRAMS[f"{function.__name__}, {name}"] = lambda name=name: function(makers[name]())


with_any_helper = functools.partial(with_each_helper, helpers=("thread", "pool", "queue"))


@dataclasses.dataclass
class Batch:
    rows: list


class Branching(nn.Module):
    def __init__(self, hand):
        super().__init__()
        self.hand, self.block = hand, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x):
        batch = Batch([x])
        return self.hand(lambda: self.block(batch.rows[0]) * (self.scale * 2) + is_tracing())


def is_tracing():
    return getattr(fx._symbolic_trace, "_is_fx_tracing_flag", False)


@with_any_helper
def symbolic_trace_keeps_submodules_and_parameters(hand):
    print(fx.symbolic_trace(Branching(hand)).code)


@with_any_helper
def a_helper_uses_the_traced_model_before_it_meets_a_proxy(hand):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.table = nn.Parameter(torch.ones(4)), nn.ParameterList([torch.ones(4)])

        def forward(self, x):
            return x + hand(lambda: self.scale * 2 + self.table[0].sum())

    print(fx.symbolic_trace(Model()).code)


@with_each_helper
def a_backend_traces_on_a_helper(hand):
    backend = Backend(lambda: hand(lambda: (make_fx(torch.sin)(X).code, torch.compiler.is_compiling())))
    print(torch.compile(new_function(), backend=backend)(X), backend.seen)


@with_each_helper
def a_backends_helper_sets_the_dtype_and_counts_a_metric(hand):
    def work():
        torch.set_default_dtype(torch.float64)
        if TORCH < (2, 11):
            torch._dynamo.utils.get_metrics_context().increment("num_graph_breaks", 1)

    torch.compile(new_function(), backend=Backend(lambda: hand(work)))(X)
    print(torch.get_default_dtype())


@with_each_helper
def a_helper_of_a_call_sees_its_dynamic_option(hand):
    look = torch.compiler.disable(lambda: print(hand(lambda: config.automatic_dynamic_shapes or TORCH >= (2, 12))))
    torch.compile(lambda x: (look(), x + 1)[1], backend="eager", dynamic=False)(X)


@with_each_helper
def export_asks_on_a_helper(hand):
    class Model(nn.Module):
        def forward(self, x):
            return x + hand(torch.compiler.is_exporting) + 2 * hand(torch.compiler.is_compiling)

    print(torch.export.export(Model(), (X,), strict=False).module()(X), torch.compiler.is_exporting())


@program
def a_thread_started_by_a_backend_compiles_afterwards():
    results = []
    later = threading.Thread(target=lambda: results.append(torch.compile(new_function(), backend="aot_eager")(X)))
    torch.compile(new_function(), backend=Backend(later.start, then="aot_eager"))(X)
    later.join()
    print(results)


@program
def strict_export_and_a_saved_program():
    torch.manual_seed(0)
    exported = torch.export.export(nn.Sequential(nn.Linear(4, 2), nn.GELU()), (X,), strict=True)
    print(exported.graph_module.code, exported.run_decompositions().module()(X))


@program
def a_tracer_subclass_and_a_nested_trace():
    class Leafy(fx.Tracer):
        def is_leaf_module(self, module, name):
            print(name, fx.symbolic_trace(lambda x: -x).code)
            return True

    print(Leafy().trace(Branching(lambda step: step())))


@program
def saved_things_hold_nothing_of_ours():
    def load():
        config.recompile_limit = 2
        return torch.compile(nn.ReLU(), backend="eager")

    torch.save(model := on_thread(load), file := io.BytesIO())
    things = [fx.symbolic_trace(nn.ReLU()), torch._dynamo.optimize, triton.set_allocator, torch.compiler.is_compiling]
    print(b"autopatch" in file.getvalue() + pickle.dumps(things) + config.save_config(), copy.deepcopy(model)(X))


@program
def signatures_and_types():
    tuner = triton.runtime.Autotuner
    for function in (tuner.run, tuner.prune_configs, threading.Thread.start, fx.Tracer.trace, type(config).patch):
        print(function.__name__, list(inspect.signature(function).parameters))
    (kernel := tuned()).run(None, 1)
    print(type(kernel.cache), sorted(vars(kernel)), kernel.nargs, isinstance(torch.compiler, type(os)))


@program
def a_deprecated_setting_names_the_users_line():
    for name in [name for name, entry in config._config.items() if getattr(entry, "deprecated", False)][:1]:
        config._config[name]._deprecation_warned = False
        setattr(config, name, config._config[name].default)
    print("assigned")


@program
def a_worker_assigns_at_each_request():
    with ThreadPoolExecutor(1) as worker:
        for _ in range(4):
            worker.submit(setattr, config, "verbose", False).result()
            config.verbose = TORCH >= (2, 12)
            print(worker.submit(lambda: config.verbose).result())
            config.verbose = False


@with_each_helper
def stances_in_blocks_calls_and_decorators(hand):
    def compiles():
        torch.compile(new_function(), backend=(backend := Backend()))(X)
        return len(backend.graphs)

    def steps():
        with torch.compiler.set_stance("force_eager"):
            print(hand(compiles))
            with torch.compiler.set_stance("default"):
                print(compiles())
            print(compiles())
            torch.compiler.set_stance("default")
            print(compiles())
        print(torch.compiler.set_stance("force_eager")(compiles)(), compiles())
        torch.compiler.set_stance("force_eager")

    for run in (lambda step: step(), hand):
        run(steps)
        print(compiles())
        torch.compiler.set_stance("default")


@program
def a_reset_beside_an_idle_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    torch.compile(plain := new_function(), backend="eager")(X)
    torch.compiler.reset()
    print(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(plain.__code__))


def numbers_around_compiles(hand):
    class Drawing(nn.Module):
        def __init__(self):
            super().__init__()
            self.lazy = nn.LazyLinear(2)

        def forward(self, x):
            return nn.functional.dropout(self.lazy(x)) + random.randint(1, 9) + constant()

    constant = torch.compiler.assume_constant_result(lambda: random.random() + torch.rand(1).item())
    random.seed(0), torch.manual_seed(0)
    for backend in ("aot_eager", Backend(lambda: hand(lambda: (torch.randn(3), random.random())))):
        torch.compiler.reset()
        state = random.getstate()
        print(torch.compile(Drawing().forward, backend=backend)(X), random.random(), torch.rand(1))
        random.setstate(state)
        print(random.random())


with_each_helper(numbers_around_compiles)


@program
def numbers_beside_a_thread_that_idles_and_one_that_polls():
    def poll():
        while not threading.Event().wait(0.001):
            pass

    for target in (threading.Event().wait, poll):
        threading.Thread(target=target, daemon=True).start()
        numbers_around_compiles(lambda step: step())


@with_each_helper
def compiled_code_that_uses_what_we_wrap(hand):
    def rewinds(x):
        state = torch.get_rng_state()
        first = torch.rand(2)
        torch.set_rng_state(state)
        with torch.random.fork_rng():
            return first + torch.rand(2) + x[0, 0]

    def lenient(x):
        with torch._dynamo.error_on_graph_break(False):
            torch._dynamo.graph_break()
        return x + 1

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(lambda y: torch.dropout(y, 0.5, True), x, use_reentrant=False)

    def outcome(function, **options):
        torch.compiler.reset(), torch.manual_seed(0)
        try:
            result = torch.compile(function, backend=(backend := Backend(then="aot_eager")), **options)(X)
        except torch._dynamo.exc.TorchDynamoException as error:
            return type(error)
        return result, len(backend.graphs)

    warnings.simplefilter("ignore")
    for function in (rewinds, checkpointed, *[lenient] * (TORCH >= (2, 9))):
        print(hand(lambda function=function: [outcome(function), outcome(function, fullgraph=True)]))
    if TORCH >= (2, 9):
        print(hand(lambda: outcome(torch._dynamo.error_on_graph_break(True)(lenient))))


@program
def non_recursive_disable():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    skipped = torch.compiler.disable(lambda x: inner(x + 10 * torch.compiler.is_dynamo_compiling()), recursive=False)
    print([torch.compile(lambda x: skipped(x), backend="eager")(X) for _ in range(2)])


@with_any_helper
def a_tuner_subclass_times_on_a_helper(hand):
    class Elsewhere(triton.runtime.Autotuner):
        def _bench(self, *args, **kwargs):
            return hand(functools.partial(super()._bench, *args, **kwargs))

        def prune_configs(self, kwargs):
            print(type(self.cache), len(pickle.dumps(self.cache)), self.nargs["n"])
            return super().prune_configs(kwargs)[1:]

    (kernel := tuned(lambda x, n, B: x.add_(B), restore_value=["x"])).__class__ = Elsewhere
    print([kernel.run(torch.zeros(1), n) for n in (1, 2, 1)], kernel.best_config)


@with_each_helper
def a_hook_launches_another_kernel_on_a_helper(hand):
    print(tuned(pre_hook=lambda *_, **__: print(hand(lambda: tuned().run(None, 1)))).run(None, 1))


@program
def hooks_and_pruning_run_as_often_and_in_the_same_order():
    def say(what):
        return lambda *args, **kwargs: print(what, kwargs.get("reset_only"))

    fake_gpu(), warnings.simplefilter("ignore")  # the compiler's output may come in another order
    configs = [triton.Config({"B": block}, pre_hook=say(block)) for block in (16, 32, 64)]
    prune = {"early_config_prune": lambda configs, *_, **__: print("prune") or configs[:2]}
    hooks = {"pre_hook": say("pre"), "post_hook": say("post"), "prune_configs_by": prune, "do_bench": Timer()}
    kernel = triton.autotune(configs, ["n"], **hooks)(sample_kernels.write_block_size)
    print([kernel[(1,)](X, 5).name for _ in range(2)], list(kernel.configs_timings.values()))


@program
def pruning_that_returns_an_iterator():
    kind = iter if TRITON < (3, 8) else list  # which asks for its length
    print(tuned(prune_configs_by={"early_config_prune": lambda configs, *_, **__: kind(configs[::2])}).run(None, 1))


@program
def a_compile_hook_sees_what_it_did():
    fake_gpu()
    triton.knobs.runtime.jit_cache_hook = lambda **facts: print("before", facts["is_manual_warmup"], len(timer.timed))
    triton.knobs.runtime.jit_post_compile_hook = lambda **facts: print("after", threading.current_thread().name)
    configs = [triton.Config({"B": block}) for block in (16, 32)]
    triton.autotune(configs, ["n"], do_bench=(timer := Timer()))(sample_kernels.write_block_size)[(1,)](X, 5)


@program
def a_later_wrapper_of_the_allocator():
    def allocate():
        holder = triton.runtime._allocation._allocator
        return holder.get() if hasattr(holder, "get") else holder

    triton.set_allocator(first := functools.partial(lambda size, *_, extra: size + extra, extra=1))
    inner = allocate()
    triton.set_allocator(lambda *request: 2 * inner(*request))
    print(allocate()(8, 8, None), inner == first, inner.keywords)


@program
def forks_inside_a_trace_a_compile_and_a_tuning():
    def in_child():
        return fork(lambda: (tuned().run(None, 1), len(make_fx(torch.sin)(X).graph.nodes)))()

    warnings.simplefilter("ignore")
    fx.symbolic_trace(lambda x: (print(in_child()), x)[1])
    torch.compile(new_function(), backend=Backend(lambda: print(in_child())))(X)
    tuned(lambda x, n, B: print(in_child()), blocks=(16, 32)).run(None, 1)


@program
def work_during_and_after_exit():
    def tune():
        configs = [triton.Config({"B": block}) for block in (16, 32, 64)]
        kernel = triton.autotune(configs, ["n"], do_bench=Timer())(triton.jit(sample_kernels.write_block_size.fn))
        print(kernel[(1,)](X, 5).name)

    fake_gpu()
    os.environ["TRITON_ALWAYS_COMPILE"] = "1"
    atexit.register(tune)
    threading.Thread(target=lambda: (threading.main_thread().join(), tune())).start()
    threading.Thread(target=threading.Event().wait, daemon=True).start()


@program
def calls_from_c_with_no_frame_above():
    atexit.register(lambda: print(config.recompile_limit))
    atexit.register(setattr, config, "recompile_limit", 30)
    atexit.register(config.patch, verbose=True)
    atexit.register(triton.set_allocator, print)
    atexit.register(torch.set_default_dtype, torch.float64)
    atexit.register(torch.compiler.set_stance, "force_eager")
    atexit.register(torch.compile(new_function(), backend="eager"), X)
    atexit.register(tuned().run, None, 1)
    atexit.register(torch.compiler.reset)
