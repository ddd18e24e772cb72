"""Inductor's real heuristics, tuner and disk cache around a kernel file. Its compiler and clock need no GPU."""

import math
import runpy
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime.errors import OutOfResources

SOURCE = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties, ReductionHint

device = DeviceProperties("cuda", {index}, 132, 90, 9, 65536, 2048, warp_size=32)
@triton_heuristics.{heuristic},
    filename=__file__,
    triton_meta={{"signature": {{"out": "*fp32"}}, "device": device, "constants": {{}}, "configs": [{{}}]}},
    inductor_meta={{"kernel_name": "{name}", "grid_type": "Grid1D", "num_load": 1, "num_reduction": 1, **{meta}}},
)
@triton.jit
def {name}(out, XBLOCK: tl.constexpr, R0_BLOCK: tl.constexpr):
    tl.store(out, {body})
"""
REDUCTION = 'reduction(size_hints={"x": 4096, "r0_": 8192}, reduction_hint=ReductionHint.DEFAULT'
ONE_CONFIG = REDUCTION.replace("DEFAULT", "INNER")


def users_kernel(*blocks):
    configs = [{"XBLOCK": 1, "R0_BLOCK": block, "num_warps": 4, "num_stages": 1} for block in blocks]
    return f"user_autotune(configs={configs}, custom_kernel=True"


class Machine:
    """The config whose R0_BLOCK is nearest to `favourite` is the fastest. A launch returns its R0_BLOCK."""

    def __init__(self, folder, favourite, registers=16, too_large=()):
        self.folder, self.timed, self.during = folder, [], lambda: None
        folder.mkdir(exist_ok=True)

        def bench(tuner, launcher, *args, **kwargs):
            self.during()
            self.timed.append(block := launcher())
            return 1.0 + abs(math.log2(block / favourite))

        def compile_config(tuner, config):
            if config.kwargs["R0_BLOCK"] in too_large:
                raise OutOfResources(2, 1, "shared memory")

            def launcher(*args, **kwargs):
                return config.kwargs["R0_BLOCK"]

            vars(launcher).update(
                config=config, store_cubin=False, cache_hash="", n_regs=registers, n_spills=0, shared=0
            )
            kernel = SimpleNamespace(n_regs=registers, hash="00")
            return SimpleNamespace(config=config, kernel=kernel, make_launcher=lambda: launcher)

        CachingAutotuner.bench, CachingAutotuner._precompile_config = bench, compile_config
        torch._dynamo.device_interface.DeviceGuard = lambda *args: nullcontext()
        CachingAutotuner.get_device_interface = lambda tuner: mock.Mock()
        triton_heuristics.triton_cache_dir = lambda device: str(folder)

    def kernel(self, heuristic=REDUCTION, name="triton_red_fused_sum_0", index=0, body="1", **meta):
        source = SOURCE.format(heuristic=heuristic, name=name, index=index, body=body, meta=meta)
        (path := self.folder / f"{hash(source):x}.py").write_text(source)
        tuner = runpy.run_path(str(path))[name]
        tuner.precompile()
        return tuner

    def launch(self, *args, **kwargs):
        return self.kernel(*args, **kwargs).run(torch.ones(1), stream=0)
