"""Ranks agree on autotune winners. Each rank is a real process, and each store is on loopback."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import triton
from support import Pause, Task, call, code_to_call, fork, free_port, messages, python, restart, run
from torch_support import Timer, tuned

import autopatch
from autopatch import AutopatchError
from autopatch.pins import stores

FAVOURITES = (16, 32, 64, 16)


def sum_rows_as_a_rank(folder):
    import sample_kernels

    dist.init_process_group("gloo")
    timer = Timer(FAVOURITES[dist.get_rank()] * 4)
    kernel = triton.autotune([triton.Config({"B": b}) for b in (64, 128, 256)], ["n"], do_bench=timer)(
        sample_kernels.sum_rows
    )
    rows, sums = torch.randn(16, 1024, generator=torch.Generator().manual_seed(0)), torch.zeros(16)
    dist.barrier()
    kernel[(16,)](rows, sums, 1024)
    (folder / f"{dist.get_rank()}.sums").write_bytes(sums.numpy().tobytes())
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "answers"), [("spmd", 1), pytest.param("off", 3, marks=[pytest.mark.harmless, pytest.mark.matrix])]
)
def test_four_ranks_under_torchrun(tmp_path, mode, answers):
    (script := tmp_path / "rank.py").write_text(code_to_call(sum_rows_as_a_rank, {"folder": tmp_path}))
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"
    run(sys.executable, *torchrun, f"--master-port={free_port()}", script, AUTOPATCH_RANKS=mode, TRITON_INTERPRET=1)
    sums = [(tmp_path / f"{rank}.sums").read_bytes() for rank in range(4)]
    assert len(set(sums)) == answers


@pytest.fixture
def file_store(tmp_path):
    return f"file://{tmp_path}/store"


def as_rank(rank, store, keys=(1,), **options):
    restart(AUTOPATCH_RANK=rank, AUTOPATCH_WORLD_SIZE=4, AUTOPATCH_STORE=store)
    kernel = tuned(timer=Timer(FAVOURITES[rank]), **options)
    return {key: kernel.run(None, key) for key in keys}, len(kernel.timed)


@pytest.mark.slow
def test_four_ranks_with_a_file_store_in_any_order_or_none(file_store):
    orders = [range(20), range(19, -1, -1), range(0, 20, 2), []]
    results = [finish()[0] for finish in [fork(as_rank, rank, file_store, orders[rank]) for rank in range(4)]]
    assert all(result.items() <= results[0].items() for result in results)


def test_a_later_rank_times_nothing_even_after_the_first_has_ended(file_store):
    assert [fork(as_rank, rank, file_store)() for rank in (2, 1)] == [({1: 64}, 3), ({1: 64}, 0)]


def test_rank_zero_serves_a_tcp_store():
    store = f"tcp://127.0.0.1:{free_port()}"
    restart(AUTOPATCH_RANK=0, AUTOPATCH_STORE=store)
    assert [fork(as_rank, rank, store)() for rank in (2, 1)] == [({1: 64}, 3), ({1: 64}, 0)]
    assert tuned().run(None, 1) == 64


def test_the_loser_of_the_race_adopts_before_its_first_launch(file_store):
    def slow_timer(call, quantiles):
        return pause(timer(call, quantiles))

    restart(AUTOPATCH_STORE=file_store)
    pause, timer, kernel = Pause(), Timer(favourite=16), tuned()
    kernel._do_bench = slow_timer
    loser = Task(kernel.run, None, 1)
    with pause:
        assert fork(as_rank, 2, file_store)() == ({1: 64}, 3)
    assert loser.result() == 64
    assert len(timer.timed) == 3


def test_agreement_is_per_source_grid_key_dtype_and_device(file_store, monkeypatch):
    def edited(x, n, B):
        return +B

    edited.__module__, edited.__name__ = "torch_support", "block_size"
    assert fork(as_rank, 2, file_store)()[0] == {1: 64}
    restart(AUTOPATCH_STORE=file_store)
    assert tuned().run(None, 1) == 64
    others = [tuned(edited).run(None, 1), tuned(blocks=(32, 64)).run(None, 1), tuned().run(None, 2)]
    assert [*others, tuned().run(torch.ones(1), 1)] == [32] * 4
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "another model")
    assert tuned().run(None, 1) == 32


def test_pins_come_first_and_warm_launches_leave_the_store_alone(file_store):
    fork(as_rank, 2, file_store)()
    restart(AUTOPATCH_STORE=file_store)
    pinned, adopting = tuned(lambda x, n, B: B), tuned()
    assert adopting.run(None, 1) == 64
    stores.connection = None
    autopatch.pin(pinned, B=16)
    assert pinned.run(None, 1) == 16
    assert adopting.run(None, 1) == 64


def test_a_winner_that_this_rank_prunes_is_not_used(file_store, caplog):
    fork(as_rank, 2, file_store)()
    prune = {"early_config_prune": lambda configs, arguments, **kwargs: configs[:2]}
    assert as_rank(1, file_store, prune_configs_by=prune) == ({1: 32}, 2)
    assert ["ruled out by the kernel's pruning" in message for message in messages(caplog)] == [True]


def test_a_killed_rank_holds_nobody_up(file_store):
    def die_tuning():
        restart(AUTOPATCH_STORE=file_store)
        kernel = tuned()
        kernel._do_bench = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
        kernel.run(None, 1)

    with pytest.raises(EOFError):
        fork(die_tuning)()
    assert [fork(as_rank, rank, file_store)() for rank in (2, 1)] == [({1: 64}, 3), ({1: 64}, 0)]


def serve(port):
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    threading.Event().wait()
    del store


@pytest.mark.parametrize("strict", [0, 1])
@pytest.mark.parametrize("fault", ["absent", "killed", "stalled", "garbled", "no folder"])
@pytest.mark.slow
@pytest.mark.on_stock("no attribute '_store'")
def test_a_faulty_store_costs_one_warning(fault, strict, caplog):
    port = free_port()
    url = "file:///no/such/folder/store" if fault == "no folder" else f"tcp://127.0.0.1:{port}"
    restart(AUTOPATCH_RANK=1, AUTOPATCH_STORE=url, AUTOPATCH_STRICT=strict)
    if fault not in ("absent", "no folder"):
        server = fork(serve, port)
        dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=30))
        tuned().run(None, 1)
        if fault == "garbled":
            stores.connection()._store = SimpleNamespace(check=bool, get=lambda key: b"\x80\x04cos\nsystem\n.")
        else:
            os.kill(server.pid, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            os.waitpid(server.pid, os.WUNTRACED)
    kernel, start = tuned(), time.monotonic()
    if strict:
        with pytest.raises(AutopatchError, match=r"the store .* failed"):
            kernel.run(None, 2)
    else:
        assert [kernel.run(None, key) for key in range(2, 30)] == [32] * 28
        assert ["This rank tunes alone" in message for message in messages(caplog)] == [True]
    assert time.monotonic() - start < 5 * stores.PATIENCE  # the promise is a bound on waiting, not a speed


def tune_as_rank_zero_goes(port, at_first):
    if at_first:
        server = fork(serve, port)
        tuned().run(None, 1)
        os.kill(server.pid, signal.SIGKILL)
        os.waitpid(server.pid, 0)
    print(tuned().run(None, 2))


@pytest.mark.parametrize("at_first", [False, True], ids=["never there", "killed"])
def test_without_rank_zero_a_rank_prints_one_line_and_ends_well(at_first):
    port = free_port()
    variables = {"AUTOPATCH_STORE": f"tcp://127.0.0.1:{port}", "AUTOPATCH_RANK": 1}
    child = call(tune_as_rank_zero_goes, {"port": port, "at_first": at_first}, "-Wignore", **variables)
    assert child.stdout == "32\n"
    assert ["tunes alone" in line for line in child.stderr.splitlines()] == [True]


def join_group(method):
    dist.init_process_group("gloo", init_method=method, rank=0, world_size=1)


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_before_a_process_group_and_after_it_is_made_again(kind, file_store, caplog):
    restart(AUTOPATCH_RANKS="spmd")
    assert [tuned().run(None, key) for key in (8, 9)] == [32, 32]
    for favourite in (16, 64):
        join_group(file_store if kind == "file" else f"tcp://127.0.0.1:{free_port()}")
        assert tuned(timer=Timer(favourite)).run(None, 1) == favourite
        assert tuned().run(None, 1) == favourite
        dist.destroy_process_group()
    assert ["there is no process group" in message for message in messages(caplog)] == [True]


def test_the_applications_own_wait_on_the_store_does_not_block_us(caplog):
    restart(AUTOPATCH_RANKS="spmd")
    join_group(f"tcp://127.0.0.1:{free_port()}")
    store = dist.distributed_c10d._get_default_store()
    other_client = store.clone()
    waiting = Task(lambda: store.wait(["go"])).until_blocked()
    assert tuned(timer=Timer(16)).run(None, 1) == 16
    assert tuned().run(None, 1) == 16
    assert messages(caplog) == []
    other_client.set("go", "")
    waiting.result()


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"AUTOPATCH_RANK": 4, "AUTOPATCH_WORLD_SIZE": 4}, "AUTOPATCH_RANK=4 is outside AUTOPATCH_WORLD_SIZE=4"),
        ({"AUTOPATCH_RANKS": "spmd", "SLURM_PROCID": 2, "SLURM_NTASKS": 2}, "SLURM_PROCID=2 is outside SLURM_NTASKS"),
    ],
)
def test_a_rank_outside_the_world(variables, complaint):
    assert complaint in python("import torch", check=False, **variables).stderr


def test_where_the_rank_comes_from(file_store):
    ranks = []
    for step in (
        lambda: restart(SLURM_PROCID=8),
        lambda: restart(PMIX_RANK=7),
        lambda: restart(PMI_RANK=6),
        lambda: restart(MV2_COMM_WORLD_RANK=5),
        lambda: restart(OMPI_COMM_WORLD_RANK=4),
        lambda: restart(RANK=3),
        lambda: join_group(file_store),
        lambda: restart(AUTOPATCH_RANK=1),
    ):
        step()
        ranks.append(autopatch.report()["rank"])
    assert ranks == [8, 7, 6, 5, 4, 3, 0, 1]
