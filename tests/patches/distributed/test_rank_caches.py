"""Each rank has cache folders of its own."""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import sample_kernels
import torch
import torch.distributed as dist
import triton
from support import call, code_to_call, free_port, restart, run
from torch_support import TORCH, fake_gpu, new_function
from triton.runtime.cache import FileCacheManager

import autopatch


def folders():
    from torch._inductor.runtime.runtime_utils import cache_dir

    return [cache_dir(), os.path.dirname(FileCacheManager("key").cache_dir)]


def roots(folder):
    return {"TORCHINDUCTOR_CACHE_DIR": folder / "inductor", "TRITON_CACHE_DIR": folder / "triton"}


def expected(folder, rank):
    return [f"{root}/autopatch-rank-{rank}" for root in roots(folder).values()]


def check_rank_and_child(folder):
    with multiprocessing.get_context("spawn").Pool(1) as children:
        assert folders() == children.apply(folders) == expected(folder, os.environ["RANK"])


@pytest.mark.slow
@pytest.mark.on_stock("ChildFailedError")
@pytest.mark.matrix
def test_ranks_and_their_children_under_a_launcher_that_is_a_rank_of_slurms(tmp_path):
    (script := tmp_path / "rank.py").write_text(
        "if __name__ == '__main__': " + code_to_call(check_rank_and_child, {"folder": tmp_path})
    )
    launcher = "import torch._dynamo, torch.distributed.run as run; run.main()"
    arguments = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", script
    run(sys.executable, "-c", launcher, *arguments, AUTOPATCH_RANKS="mpmd", SLURM_PROCID=7, **roots(tmp_path))
    assert sorted(os.listdir(tmp_path / "triton")) == ["autopatch-rank-0", "autopatch-rank-1"]


def print_folders():
    print(folders())


@pytest.mark.fresh(AUTOPATCH_RANKS="mpmd")
@pytest.mark.matrix
def test_a_rank_known_only_from_its_process_group_and_folders_set_in_code(tmp_path):
    os.environ.update({name: str(root) for name, root in roots(tmp_path).items()})
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    assert folders() == eval(call(print_folders).stdout) == expected(tmp_path, 0)
    dist.destroy_process_group()


def test_builds_land_in_the_ranks_folder(tmp_path):
    restart(AUTOPATCH_RANKS="mpmd", AUTOPATCH_RANK=3, **roots(tmp_path))
    fake_gpu()
    sample_kernels.write_block_size[(1,)](torch.zeros(1), 1, 16)
    assert [path.parents[1].name for path in tmp_path.rglob("*.cubin")] == ["autopatch-rank-3"]


def test_default_folders_and_tritons_knob_get_a_level_too(tmp_path):
    del os.environ["TRITON_CACHE_DIR"], os.environ["TORCHINDUCTOR_CACHE_DIR"]
    restart(AUTOPATCH_RANKS="mpmd", AUTOPATCH_RANK=3, TRITON_HOME=tmp_path)
    assert [os.path.basename(folder) for folder in folders()] == ["autopatch-rank-3"] * 2
    triton.knobs.cache.dir = str(tmp_path / "mine")
    assert folders()[1] == f"{tmp_path}/mine/autopatch-rank-3"


def test_inductors_triton_kernels_stay_in_its_folder(tmp_path):
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    del os.environ["TRITON_CACHE_DIR"]
    restart(AUTOPATCH_RANKS="mpmd", AUTOPATCH_RANK=3, TORCHINDUCTOR_CACHE_DIR=tmp_path, TRITON_HOME=tmp_path / "home")
    assert folders()[1] == f"{tmp_path}/home/.triton/cache/autopatch-rank-3"
    os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(0)  # as inductor does before its first kernel
    assert folders()[1] == triton_cache_dir(0) == f"{tmp_path}/autopatch-rank-3/triton/0"


def test_a_process_with_no_rank_gets_an_error_when_it_needs_a_folder():
    restart(AUTOPATCH_RANKS="mpmd")
    for use in (folders, lambda: torch.compile(new_function(), backend="eager")):
        with pytest.raises(autopatch.AutopatchError, match="this process has no rank"):
            use()


@pytest.mark.harmless
@pytest.mark.skipif(TORCH < (2, 16), reason="torch.compiler.precompile comes with torch 2.16")
@pytest.mark.slow
@pytest.mark.matrix
def test_precompile_keeps_its_own_triton_folder(tmp_path):
    def forward(x):
        return x + 1

    restart(AUTOPATCH_RANKS="mpmd", AUTOPATCH_RANK=3, **roots(tmp_path))
    fake_gpu()
    triton.backends.backends["nvidia"].driver.is_active = lambda: True
    files = {"artifact_path": tmp_path / "model.py", "cache_path": tmp_path / "model.cache"}
    with torch.compiler.precompile.capture(forward, **files) as capture:
        sample_kernels.write_block_size[(1,)](torch.zeros(1), 1, 16)
        assert len(list(Path(triton.knobs.cache.dir).glob("*/*.cubin"))) == 1
        assert capture(torch.ones(1)) == 2
    assert files["cache_path"].exists()
