"""The choices that shape a graph, and the graph cache. Inductor's real templates on a CPU, under a false clock."""

import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from inductor_support import Machine
from support import call, fork, messages, restart
from torch_support import TORCH

import autopatch


def linear_layer(favourite):
    from torch._dynamo.utils import counters
    from torch._inductor import select_algorithm
    from torch._inductor.utils import run_and_get_code

    def time(self, choices, *args, **kwargs):
        timed.extend(choices)
        return {choice: 1.0 if (choice.name == "bmm") == (favourite == "Extern") else 2.0 for choice in choices}

    timed = []
    select_algorithm.AlgorithmSelectorCache.benchmark_in_current_process = classmethod(time)
    torch._inductor.config.max_autotune_gemm_backends = "ATEN,CPP"
    torch._inductor.config.precompilation_timeout_seconds = 0
    torch._inductor.config.cpp.vec_isa_ok = True  # each probe of the CPU would import torch in a new process
    x, weight = torch.ones(64, 64), torch.ones(64, 64)
    code = run_and_get_code(torch.compile(lambda a, b: torch.bmm(a[None], b[None]), mode="max-autotune"), x, weight)[1]
    facts = (
        "Extern" if "extern_kernels.bmm" in code[0] else "Cpp",
        len(timed),
        counters["inductor"]["fxgraph_cache_hit"],
    )
    print(json.dumps([*facts, autopatch.report()["unmatched_pins"]]))


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    """A cache with the built template, which takes long, and no choice."""
    cache = tmp_path_factory.mktemp("headers")
    call(linear_layer, {"favourite": "Cpp"}, TORCHINDUCTOR_CACHE_DIR=cache)
    for choices in ("cache", "fxgraph", "aotautograd"):
        shutil.rmtree(cache / choices, ignore_errors=True)
    return cache


@pytest.fixture
def run(tmp_path, headers):
    """Returns the winner, the number of timings and of graphs from the cache."""

    def in_process(favourite, cache, **variables):
        if not (folder := tmp_path / cache).exists():
            shutil.copytree(headers, folder)
        child = call(linear_layer, {"favourite": favourite}, TORCHINDUCTOR_CACHE_DIR=folder, **variables)
        *facts, unmatched = json.loads(child.stdout.splitlines()[-1])
        assert unmatched == [], child.stderr
        assert "autopatch:" not in child.stderr, child.stderr
        return tuple(facts)

    return in_process


@pytest.mark.slow
@pytest.mark.matrix
def test_a_template_is_replayed_and_cached_graphs_neither_overrule_nor_leak(run, tmp_path):
    replay = {"AUTOPATCH_PINS": tmp_path / "pins", "AUTOPATCH_UNPINNED": "error"}
    assert run("Cpp", "recorder", AUTOPATCH_RECORD=tmp_path / "other") == ("Cpp", 2, 0)
    assert run("Extern", "recorder", AUTOPATCH_RECORD=tmp_path / "pins") == ("Cpp", 0, 1)
    assert run("Extern", "shared", **replay) == ("Cpp", 0, 0)
    assert run("Extern", "shared") == ("Extern", 2, 0)
    assert run("Extern", "shared", **replay) == ("Cpp", 0, 1)


@pytest.mark.slow
@pytest.mark.matrix
def test_a_peers_template_overrules_a_cached_graph(run, tmp_path):
    monday, tuesday = ({"AUTOPATCH_STORE": f"file://{tmp_path}/{day}"} for day in ("monday", "tuesday"))
    assert run("Cpp", "one", **monday) == ("Cpp", 2, 0)
    assert run("Extern", "two", **tuesday) == ("Extern", 2, 0)
    assert run("Extern", "two", **monday) == ("Cpp", 0, 0)
    assert run("Extern", "two", **monday) == ("Cpp", 0, 1)


class Template:
    layout = SimpleNamespace(device=torch.device("cpu"))

    def __init__(self, name):
        self.name, self.failed = name, False

    def hash_key(self):
        return self.name


class ExternKernelCaller(Template):
    pass


def choose_template(times, failing=(), **variables):
    from torch._inductor.codecache import PersistentCache

    restart(**variables)
    torch._inductor.config.autotune_local_cache, torch._inductor.config.max_autotune = False, True
    choices = [(ExternKernelCaller if name == "library" else Template)(name) for name in times]
    if not PersistentCache().lookup(choices, "mm", "inputs", None):  # so it compiles them all
        for choice in choices:
            choice.failed = choice.name in failing
    left = [choice for choice in choices if not choice.failed]
    found = PersistentCache().lookup(left, "mm", "inputs", lambda some: {one: times[one.name] for one in some})
    return min(found, key=found.get).name


def test_first_takes_the_librarys_kernel_unless_it_cannot_run():
    assert choose_template({"a": 1.0, "library": 2.0}, AUTOPATCH_UNPINNED="first") == "library"
    cannot = float("inf")
    assert choose_template({"a": cannot, "b": 2.0, "c": 1.0, "library": cannot}, AUTOPATCH_UNPINNED="first") == "b"


def test_a_template_that_did_not_compile_does_not_change_the_question(tmp_path):
    fork(lambda: choose_template({"a": 1.0, "b": 2.0, "c": 3.0}, ["a"], AUTOPATCH_RECORD=tmp_path / "pins"))()
    replay = {"AUTOPATCH_PINS": tmp_path / "pins", "AUTOPATCH_UNPINNED": "error"}
    assert choose_template({"a": 1.0, "b": 3.0, "c": 2.0}, ["a"], **replay) == "b"


def pad(machine, faster):
    from torch._inductor.fx_passes import pad_mm

    compare = getattr(pad_mm, "is_padded_faster", None) or pad_mm.should_pad
    pad_mm.set_cached_should_pad = lambda key, value: None
    known = pad_mm.get_cached_should_pad("shapes")
    return compare("shapes", 2.0, 1.0 if faster else 3.0) if known is None else known


def fusion(machine, faster):
    from torch._inductor.codegen.triton import TritonScheduling
    from torch._inductor.virtualized import V

    (machine.folder / "fused.kernel_perf").write_text("1.5" if faster else "3.0")  # inductor's own cache of it
    module = SimpleNamespace(triton_=machine.kernel(), __file__=str(machine.folder / "fused.py"))
    graph = SimpleNamespace(device_type="cpu", get_current_device_or_throw=lambda: None)
    torch._inductor.codegen.triton.get_interface_for_device = lambda _: SimpleNamespace(device=nullcontext)
    with V.set_graph_handler(graph):
        return object.__new__(TritonScheduling).benchmark_codegened_module(module)[0]


def multi_kernel(machine, faster):
    from torch._inductor.codegen import multi_kernel

    times = iter([2.0, 1.0 if faster else 3.0])
    clock = lambda *args, **kwargs: next(times)  # noqa: E731
    multi_kernel.benchmarker = SimpleNamespace(benchmark=clock, benchmark_gpu=clock)
    kernels, rest = [machine.kernel(body=body) for body in "12"], [[[slice(0, 1)]] * 2] * (TORCH >= (2, 9))
    multi_kernel.MultiKernelCall.cache_file_path = lambda self: machine.folder / "picked"
    (both := multi_kernel.MultiKernelCall("both", kernels, *rest)).run(None, stream=0)
    return both.picked_kernel


@pytest.mark.parametrize(("choice", "tuned", "first"), [(pad, True, False), (fusion, 1.5, 1.0), (multi_kernel, 1, 0)])
def test_the_other_choices_follow_each_mode(tmp_path, choice, tuned, first):
    def run(faster, **variables):
        return fork(lambda: (restart(**variables), choice(Machine(tmp_path / "cache", 8), faster))[1])()

    store = f"file://{tmp_path}/store"
    assert run(True, AUTOPATCH_RECORD=tmp_path / "pins", AUTOPATCH_STORE=store) == tuned != run(False)
    assert run(False, AUTOPATCH_PINS=tmp_path / "pins", AUTOPATCH_UNPINNED="error") == tuned
    assert run(False, AUTOPATCH_STORE=store) == tuned
    assert run(True, AUTOPATCH_UNPINNED="first") == first


def test_a_choice_that_is_not_covered_is_named_once(caplog):
    from torch._inductor.codecache import FxGraphHashDetails

    restart(AUTOPATCH_UNPINNED="first", AUTOPATCH_STRICT=1)
    torch.backends.cudnn.benchmark = True
    for _ in range(2):
        FxGraphHashDetails(None, [], {}, [])
    assert ["torch.backends.cudnn.benchmark = True" in message for message in messages(caplog)] == [True]


@pytest.mark.skipif(TORCH < (2, 10), reason="torch does not tell which timings can change numbers")
def test_a_timing_that_we_do_not_know_is_named_once(caplog):
    from torch._inductor.runtime import benchmarking

    restart(AUTOPATCH_UNPINNED="first")
    for module in ("my_benchmark", "torch._inductor.new_pass", "torch._inductor.new_pass"):
        exec("benchmarking.may_ban_benchmarking()", {"__name__": module, "benchmarking": benchmarking})
    assert ["torch._inductor.new_pass" in message for message in messages(caplog)] == [True]


def test_a_pin_from_code_changes_the_graphs_key():
    from torch._inductor.codecache import compiled_fx_graph_hash

    def key():
        return compiled_fx_graph_hash(torch.fx.GraphModule({}, torch.fx.Graph()), [], {}, [])[0]

    keys = [key()]
    for block in (16, 32, 32):
        autopatch.pin("my.kernel", B=block)
        keys.append(key())
    assert len(set(keys)) == 3


def bundle(folder, load=None, **variables):
    """Compiles a graph with empty caches. Returns its cache bundle, and whether the one that it loaded has hit."""
    restart(TORCHINDUCTOR_CACHE_DIR=folder, **variables)
    torch._inductor.config.cpp.vec_isa_ok = True
    if load:
        torch.compiler.load_cache_artifacts(load)
    torch.compile(lambda x: x @ x)(torch.ones(2, 2))
    counters = torch._dynamo.utils.counters
    hits = max(counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"])
    return torch.compiler.save_cache_artifacts()[0], hits


@pytest.mark.slow
@pytest.mark.parametrize("saved_under", ["tune", pytest.param("first", marks=pytest.mark.harmless)])
@pytest.mark.parametrize("is_bundled", [False, True])
def test_a_cache_bundle_that_will_miss_under_a_mode_is_named_with_the_remedy(is_bundled, saved_under, tmp_path, caplog):
    torch._functorch.config.bundled_autograd_cache = is_bundled
    saved, _ = fork(lambda: bundle(tmp_path / "saver", AUTOPATCH_UNPINNED=saved_under))()
    _, hits = bundle(tmp_path / "loader", saved, AUTOPATCH_UNPINNED="first")
    assert hits == (saved_under == "first")
    assert ["Call save_cache_artifacts in a run" in message for message in messages(caplog)] == [True] * (not hits)
