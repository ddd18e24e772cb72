"""When upstream changes shape, a patch declines whole and says why, and the others go on."""

from pkgutil import resolve_name

import pytest
import torch
import triton
from support import messages, python, restart, states
from torch_support import new_function, tuned

import autopatch
from autopatch import registry
from autopatch.catalog import PATCHES

# For each patch, something that it checks late, so that it has changes to take back.
TARGETS = {
    "own-frames": "torch._C._dynamo.eval_frame:set_code_exec_strategy",
    "deferred-errors": "torch._dynamo:optimize",
    "settings-store": "torch.utils._config_module:ConfigModule._get_dict",
    "settings-threads": "concurrent.futures:ThreadPoolExecutor.submit",
    "settings-compile": "torch._inductor.compile_fx:_compile_fx_inner",
    "settings-env": "torch.utils._config_module:install_config_module",
    "keep-global-state": "torch._C:_set_deterministic_algorithms",
    "compile-once": "torch._dynamo.guards:CheckFunctionManager.invalidate",
    "limit-report": "torch._dynamo.convert_frame:exceeds_recompile_limit",
    "fullgraph-count": "torch._dynamo.eval_frame:set_fullgraph_compiled_frame_count",
    "dynamic-option": "torch.utils._config_module:ConfigModule._make_closure_patcher",
    "compile-metrics": "torch._dynamo.utils:get_metrics_context",
    "tracing-flags": "torch.fx._symbolic_trace:is_fx_tracing",
    "fx-turns": "torch._dynamo.convert_frame:compile_lock",
    "fx-lazy-code": "torch.fx._lazy_graph_module:_LazyGraphModule._real_recompile",
    "fake-device-guard": "torch._C:_ensureCUDADeviceGuardSet",
    "cudagraph-threads": "torch._inductor.cudagraph_trees:CUDAGraphTreeManager.record_function",
    "inductor-autotune-lock": "torch._inductor.runtime.triton_heuristics:CachingAutotuner.autotune_to_one_config",
    "late-compile": "torch._inductor.select_algorithm:ThreadPoolExecutor",
    "autotune-choice": "triton.runtime.errors:PTXASError",
    "autotune-lock": "triton.runtime.autotuner:Autotuner.warmup",
    "autotune-fast-path": "triton:Config.all_kwargs",
    "inductor-pins": "torch._higher_order_ops.triton_kernel_wrap:TritonHOPifier.call_triton_kernel",
    "triton-allocator": "triton.runtime._allocation:NullAllocator",
    "triton-kernel-load": "triton.compiler.compiler:CompiledKernel._init_handles",
    "triton-cache-io": "triton.runtime.autotuner:Autotuner.check_disk_cache",
    "rank-store": "torch.distributed.distributed_c10d:_get_default_store",
    "rank-caches": "torch._inductor.runtime.cache_dir_utils:default_cache_dir",
}
ALSO_AFFECTED = {
    "settings-store": {"settings-compile"},
    "settings-env": {"settings-store", "settings-compile"},
    "autotune-lock": {"autotune-fast-path"},
    "autotune-fast-path": {"autotune-choice"},
}


def remove(target):
    module, _, path = target.partition(":")
    owner_name, _, name = path.rpartition(".")
    delattr(owner := resolve_name(f"{module}:{owner_name}"), name)
    if hasattr(owner, name):  # a base class has one too
        setattr(owner, name, None)
    return name


@pytest.mark.parametrize("name", [patch.name for patch in PATCHES])
def test_a_patch_declines_whole(name, caplog):
    restart(AUTOPATCH_RANKS={"rank-store": "spmd", "rank-caches": "mpmd"}.get(name, "off"), AUTOPATCH_RANK=0)
    before = states()
    if before[name] == "not needed":
        pytest.skip("upstream is right here")
    autopatch.uninstall()
    missing = remove(TARGETS[name])
    autopatch.install()
    status = next(patch for patch in autopatch.status() if patch.name == name)
    assert status.state == "declined"
    assert missing in status.reason
    assert not registry._progress[name].edits._undo
    assert sum(f"patch {name} declined" in message for message in messages(caplog)) == 1
    assert {other for other, state in states().items() if state != before[other]} <= {
        name,
        *ALSO_AFFECTED.get(name, ()),
    }


def test_a_changed_signature_declines():
    autopatch.uninstall()
    triton.runtime.Autotuner.prune_configs = lambda self, args, kwargs: self.configs
    autopatch.install()
    assert "takes ('self', 'args', 'kwargs')" in {p.name: p.reason for p in autopatch.status()}["autotune-choice"]


def test_patches_that_mirror_upstream_decline_quietly_on_untested_versions(caplog):
    torch.__version__, triton.__version__ = type(torch.__version__)("2.99.0"), "3.99.0"
    restart(AUTOPATCH_STRICT=1)
    assert [name for name, state in states().items() if state == "declined"] == ["compile-once", "autotune-fast-path"]
    assert torch.compile(new_function(), backend="eager")(torch.ones(1)) == 2
    assert (tuned().run(None, 1), triton.runtime.Autotuner.run.serialized, messages(caplog)) == (32, True, [])


@pytest.mark.parametrize("strict", [0, 1])
def test_the_import_works_and_strict_raises_only_at_compile(strict):
    code = """
        import wrapt
        wrapt.when_imported("triton.compiler.compiler")(lambda module: delattr(module.CompiledKernel, "_init_handles"))
        import torch._dynamo, triton
        print("imported")
        print(torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)).item())
    """
    child = python(code, check=False, AUTOPATCH_STRICT=strict)
    assert child.stdout == ("imported\n" if strict else "imported\n2.0\n")
    assert (
        child.stderr.count("patch triton-kernel-load declined: CompiledKernel._init_handles is missing") == 1 + strict
    )
