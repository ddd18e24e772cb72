"""Pins on Triton's real autotuner."""

from pathlib import Path

import pytest
import torch
import triton
from support import NOTHING_REPORTED, call, messages, python, restart
from torch_support import Timer, fake_gpu, tuned

import autopatch
from autopatch import AutopatchError
from autopatch.pins import in_force

KERNEL = "torch_support.block_size"


@pytest.fixture
def use_pins(tmp_path):
    def use(*pins, **variables):
        path = tmp_path / "pins.toml"
        path.write_text("version = 1\n" + "".join(f"[[pin]]\n{pin}\n".replace("; ", "\n") for pin in pins))
        restart(AUTOPATCH_PINS=path, **variables)

    return use


def test_a_pin_times_nothing_and_can_be_narrowed(use_pins):
    use_pins(
        'kernel = "torch_support.*"; config = { B = 16 }',
        f'kernel = "{KERNEL}"; config = {{ B = 64 }}; key = {{ n = 2 }}; dtypes = ["float16"]; device = "cpu"',
    )
    kernel, half = tuned(), torch.ones(1).half()
    assert [kernel.run(half, 2), kernel.run(n=2, x=half), kernel.run(half, 1), kernel.run(half.float(), 2)] == [
        64,
        64,
        16,
        16,
    ]
    assert kernel.timed == []


def test_a_pin_takes_the_first_config_that_has_its_values():
    kernel = tuned()
    kernel.configs = [triton.Config({"B": b}, num_warps=warps) for warps in (4, 8) for b in (16, 32)]
    autopatch.pin(kernel, num_warps=8)
    assert kernel.run(None, 1) == 16
    assert kernel.best_config is kernel.configs[2]


@pytest.mark.parametrize("way", ["name", "wildcard", "heuristics"])
def test_pin_in_code_also_holds_for_keys_already_tuned(way):
    kernel = tuned()
    assert kernel.run(None, 1) == 32
    autopatch.pin({"name": KERNEL, "wildcard": "*.block_?ize", "heuristics": triton.heuristics({})(kernel)}[way], B=64)
    assert kernel.run(None, 1) == 64


def test_a_pin_outside_the_grid_lists_the_grid(use_pins):
    use_pins(f'kernel = "{KERNEL}"; config = {{ B = 7 }}')
    grid = r"has \{ B = 7 \}. Its grid is:\n  \{ B = 16, .*\n  \{ B = 32, .*\n  \{ B = 64, "
    with pytest.raises(AutopatchError, match=r"pins.toml, pin 1 .*" + grid):
        tuned().run(None, 1)
    with pytest.raises(AutopatchError, match=grid):
        autopatch.pin(tuned(), B=7)
    with pytest.raises(AutopatchError, match=r"needs a @triton\.autotune kernel"):
        autopatch.pin(len, B=7)


def up_to_n(configs, arguments, **kwargs):
    return [config for config in configs if config.kwargs["B"] <= arguments["n"]]


def test_the_kernels_own_pruning_outranks_a_pin(use_pins, caplog):
    use_pins(f'kernel = "{KERNEL}"; config = {{ B = 64 }}')
    kernel = tuned(prune_configs_by={"early_config_prune": up_to_n})
    assert kernel.run(None, 64) == 64
    assert kernel.run(None, 40) == 32
    assert ["pruning rules it out" in message for message in messages(caplog)] == [True]


@pytest.mark.on_stock(NOTHING_REPORTED)
def test_a_key_that_the_kernel_lacks_is_reported(use_pins, caplog):
    use_pins(f'kernel = "{KERNEL}"; config = {{ B = 64 }}; key = {{ N = 1 }}')
    assert tuned().run(None, 1) == 32
    assert "its key names N, but the kernel is tuned by ['n']" in messages(caplog)[0]


def test_a_pinned_launch_zeroes_what_a_tuning_would():
    kernel = tuned(lambda x, n, B: x.add_(B), reset_to_zero=["x"])
    autopatch.pin(kernel, B=16)
    assert kernel.run(torch.ones(1), 1) == 16


@pytest.mark.parametrize("n", [20, 64], ids=["one config left", "three"])
@pytest.mark.parametrize("way", ["pin", "peer", "first"])
def test_a_first_launch_leaves_its_arguments_as_a_stock_tuning_would(way, n, tmp_path):
    def total():
        kernel = tuned(lambda x, n, B: x.add_(1), reset_to_zero=["x"], prune_configs_by={"early_config_prune": up_to_n})
        return kernel.run(torch.full((1,), 10.0), n).item(), bool(kernel.timed)

    autopatch.uninstall()
    stock, pins = total()[0], tmp_path / "pins"
    modes = {
        "pin": {"AUTOPATCH_RECORD": pins, "AUTOPATCH_PINS": pins},
        "peer": {"AUTOPATCH_STORE": f"file://{tmp_path}/store"},
        "first": {"AUTOPATCH_UNPINNED": "first"},
    }
    restart(**modes[way])
    assert total()[0] == stock
    restart()
    assert total() == (stock, False)


@pytest.mark.parametrize("overridden", ["prune_configs", "_bench"])
@pytest.mark.on_stock("ZeroDivisionError")
def test_a_pin_holds_for_a_subclass_that_prunes_or_times_by_itself(overridden):
    own = {"prune_configs": lambda self, kwargs: self.configs, "_bench": lambda *args, **kwargs: 1 / 0}
    kernel = tuned()
    kernel.__class__ = type("Own", (type(kernel),), {overridden: own[overridden]})
    autopatch.pin(kernel, B=64)
    assert kernel.run(None, 1) == 64
    assert kernel.timed == []


def test_unpinned_first_takes_the_first_config_that_can_run():
    def too_big_below_32(x, n, B):
        if B < 32 or n < 0:
            raise triton.OutOfResources(2, 1, "shared memory")
        return B

    restart(AUTOPATCH_UNPINNED="first")
    kernel = tuned(too_big_below_32, Timer(favourite=64))
    assert kernel.run(None, 1) == 32
    assert kernel.run(None, 1) == 32
    assert kernel.timed == []
    with pytest.raises(triton.OutOfResources):
        kernel.run(None, -1)


def test_unpinned_error_names_the_launch():
    restart(AUTOPATCH_UNPINNED="error")
    assert tuned(blocks=[16]).run(None, 1) == 16
    with pytest.raises(AutopatchError, match=rf"no pin for {KERNEL} with key \{{'n': 1\}}"):
        tuned().run(None, 1)


def test_warm_launches_look_no_pin_up(use_pins):
    use_pins(f'kernel = "{KERNEL}"; config = {{ B = 64 }}')
    kernel = tuned()
    kernel.run(None, 1)
    in_force.from_files = None
    assert kernel.run(None, 1) == 64


def sum_rows(favourite):
    import sample_kernels

    configs = [triton.Config({"B": block}) for block in (16, 64, 256)]
    kernel = triton.autotune(configs, key=["n"], do_bench=(timer := Timer(favourite)))(sample_kernels.sum_rows)
    rows, sums = torch.randn(8, 256, generator=torch.Generator().manual_seed(0)), torch.zeros(8)
    kernel[(8,)](rows, sums, 256)
    print(sums.numpy().tobytes().hex(), len(timer.timed))


@pytest.mark.slow
def test_a_recorded_run_replays_bit_for_bit(tmp_path):
    def result(favourite, **variables):
        return call(sum_rows, {"favourite": favourite}, TRITON_INTERPRET=1, **variables).stdout.split()

    both = {"AUTOPATCH_RECORD": tmp_path / "pins.toml", "AUTOPATCH_PINS": tmp_path / "pins.toml"}
    recorded, replayed, alone = result(16, **both), result(256, **both), result(256)
    assert recorded[1] == "3"
    assert replayed[1] == "0"
    assert recorded[0] == replayed[0] != alone[0]


def test_a_bad_pin_file_fails_the_import_and_pins_import_nothing(tmp_path):
    assert "cannot be read" in python("import triton", check=False, AUTOPATCH_PINS=tmp_path / "absent").stderr
    (tmp_path / "pins").write_text('version = 1\n[[pin]]\nkernel = "this.kernel"\nconfig = { B = 1 }')
    assert (
        python("import triton, sys; print('this' in sys.modules)", AUTOPATCH_PINS=tmp_path / "pins").stdout == "False\n"
    )


def grid_under_torch_compile():
    import sample_kernels
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    fake_gpu()
    torch.utils._triton.has_triton = torch._dynamo.variables.builder.has_triton = lambda **_: True
    kernel = triton.autotune([triton.Config({"B": b}) for b in (16, 32, 64)], key=["n"])(
        sample_kernels.write_block_size
    )
    grids = []

    def backend(graph, inputs):
        indices = [node.kwargs["kernel_idx"] for node in graph.graph.nodes if "kernel_idx" in node.kwargs]
        grids.extend([c.kwargs["B"] for c in kernel_side_table.get_kernel(index).configs] for index in indices)
        return lambda *args: ()

    torch.compile(lambda out: (kernel[(1,)](out, 1), None)[1], backend=backend, fullgraph=True)(torch.zeros(1))
    assert len(kernel.configs) == 3
    return grids


def test_under_torch_compile_only_a_pin_with_no_key_narrows_the_grid(use_pins):
    name = 'kernel = "sample_kernels.write_block_size"'
    use_pins(f"{name}; config = {{ B = 64 }}", f"{name}; config = {{ B = 16 }}; key = {{ n = 1 }}")
    assert grid_under_torch_compile() == [[64]]


def test_a_pin_file_that_0_2_recorded_still_decides():
    restart(AUTOPATCH_PINS=Path(__file__).with_name("written_by_0_2.toml"), AUTOPATCH_UNPINNED="error")
    kernel = tuned(timer=Timer(favourite=64))
    assert [kernel.run(None, n) for n in (1, 3, 4, 5, 6)] == [32] * 5
    assert kernel.timed == []
