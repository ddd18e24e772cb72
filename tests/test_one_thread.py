"""A program with one thread sees no difference: in its values, its tuners' attributes, its logs or its warnings."""

import io
import logging
import os
import warnings
import weakref

import pytest
import torch
import triton
from torch._dynamo import config as dynamo
from torch._inductor import config as inductor
from torch_support import Backend, PythonKernel, Timer, block_size, new_function, tuned

import autopatch

pytestmark = pytest.mark.harmless
OUR_FOLDER = os.path.dirname(autopatch.__file__) + os.sep
X = torch.ones(1)


def test_dynamo_does_not_look_into_a_frame_that_it_skips_by_name():
    class Node:
        def __setattr__(self, name, value):
            object.__setattr__(self, name, value)

    node, orphan = Node(), Node()
    orphan.parent = weakref.proxy(Node())
    link = torch.compiler.disable(lambda: setattr(node, "parent", orphan.parent), recursive=False)
    assert torch.compile(lambda x: (link(), x + 1)[1], backend="eager")(X) == 2


def test_a_frame_that_is_disabled_alone_is_not_compiled_but_its_callee_is():
    inner, backend = new_function(), Backend()
    outer = torch.compiler.disable(lambda x: inner(x * 2), recursive=False)
    assert torch.compile(lambda x: outer(x), backend=backend)(X) == 3
    assert ["mul" in graph.code for graph in backend.graphs] == [False]


@pytest.mark.parametrize("way", ["load_config", "assignment"])
def test_what_a_backend_sets_outlasts_the_compile(way):
    def set_it():
        inductor.load_config({"max_fusion_size": 7}) if way == "load_config" else setattr(
            inductor, "max_fusion_size", 7
        )

    torch.compile(new_function(), backend=Backend(set_it))(X)
    assert inductor.max_fusion_size == 7


def test_torchs_setters_warn_from_where_they_do_on_stock():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.set_warn_always(True), torch.set_default_tensor_type(torch.FloatTensor)
    assert [warning.filename for warning in seen] == [torch.__file__]


def test_a_deprecated_setting_warns_from_the_users_line():
    entries = [(m, k, e) for m in (dynamo, inductor) for k, e in m._config.items() if getattr(e, "deprecated", False)]
    if not entries:
        pytest.skip("this release marks no setting as deprecated")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for module, key, entry in entries:
            entry._deprecation_warned = False
            with module.patch({key: entry.default}):
                pass
    assert [warning.filename for warning in seen if warning.filename.startswith(OUR_FOLDER)] == []
    assert seen


def test_no_file_of_ours_shows_in_a_graph_breaks_log():
    def breaks(x):
        print(end="")
        return x + 1

    torch._logging.set_logs(graph_breaks=True)
    logging.getLogger("torch._dynamo").handlers[:] = [logging.StreamHandler(text := io.StringIO())]
    torch.compile(breaks, backend="eager")(X)
    assert __file__ in text.getvalue()
    assert OUR_FOLDER not in text.getvalue()


def test_no_file_of_ours_shows_in_a_compiles_recorded_stack():
    torch.compile(new_function(), backend="eager")(X)
    stack = getattr(torch._dynamo.utils.get_compilation_metrics()[-1], "stack_trace", None)
    if not stack:
        pytest.skip("this release records no stack")
    assert [line for line in stack if OUR_FOLDER in line] == []
    assert any("call_in_fork" in line for line in stack)  # stock leaves out the innermost two callers


def test_no_file_of_ours_shows_in_a_nodes_stack_trace():
    (tracer := torch.fx.Tracer()).record_stack_traces = True
    graph = tracer.trace(torch.nn.Sequential(torch.nn.Sequential(torch.nn.ReLU())))
    traces = "".join(node.stack_trace or "" for node in graph.nodes)
    assert "container.py" in traces
    assert OUR_FOLDER not in traces


@pytest.mark.parametrize("attribute", ["bench_time", "configs_timings", "best_config"])
def test_an_attribute_that_the_user_has_set_follows_the_next_tuning(attribute):
    setattr(kernel := tuned(), attribute, 0)
    kernel.run(None, 1)
    assert getattr(kernel, attribute) is vars(kernel)[attribute]
    assert vars(kernel)[attribute]


def test_a_hook_reads_the_tuners_own_cache_results():
    seen = set()
    kernel = tuned(pre_hook=lambda *args, **kwargs: seen.add(kernel.cache_results))
    kernel.run(None, 1)
    assert seen == {False}


@pytest.mark.parametrize("members", [{"nargs": None}, {"best_config": None}, "__setattr__"])
def test_a_tuners_subclass_may_declare_or_watch_its_attributes(members):
    def watch(self, name, value):
        assigned.append(name)
        object.__setattr__(self, name, value)

    assigned, hooked = [], []
    subclass = type("Own", (triton.runtime.Autotuner,), {members: watch} if members == "__setattr__" else members)
    configs = [triton.Config({"B": block}, pre_hook=hooked.append) for block in (16, 32)]
    kernel = subclass(PythonKernel(block_size), ["x", "n", "B"], configs, ["n"], None, None, do_bench=Timer())
    assert [kernel.run(None, 1) for _ in range(3)] == [32] * 3
    assert hooked[-1]["n"] == 1
    assert kernel.best_config == configs[1]
    assert assigned.count("best_config") == (3 if members == "__setattr__" else 0)
