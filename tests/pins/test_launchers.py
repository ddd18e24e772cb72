"""Ranks under real launchers, on loopback, and the address that rank 0 serves."""

import os
import shutil
import socket
import sys

import pytest
from support import code_to_call, free_port, messages, restart, run, states, wait_until
from torch_support import Timer, tuned

from autopatch.core import ranks
from autopatch.pins import stores

MPI = {
    "Open MPI": ["mpirun.openmpi", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "self"],
    "MPICH": ["mpiexec.mpich", "-hosts", "127.0.0.1"],
}


def tune_as_a_rank(folder):
    """Each would choose another config. Rank 0 serves the store, so it stays until both have their answer."""
    winner = tuned(timer=Timer(favourite=(16, 64)[ranks.rank()])).run(None, 1)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "1")
    (folder / f"{attempt} {ranks.rank()} {ranks.world_size()} {ranks.on_host()} {winner}").touch()
    wait_until(lambda: len(list(folder.glob(f"{attempt} *"))) == 2, 120)
    sys.exit(attempt == "0")


def assert_two_ranks_agreed(folder):
    first, second = sorted(path.name.split() for path in folder.glob("1 *"))
    assert first[1:4] == ["0", "2", "2"]
    assert second[1:4] == ["1", "2", "2"]
    assert first[4] == second[4]


@pytest.mark.slow
@pytest.mark.parametrize("name", MPI)
def test_two_ranks_under_mpi(name, tmp_path):
    if not shutil.which(MPI[name][0]):
        pytest.skip(f"needs {name}")
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    program = sys.executable, "-c", code_to_call(tune_as_a_rank, {"folder": tmp_path})
    run(*MPI[name], "-n", "2", *program, AUTOPATCH_STORE=f"tcp://127.0.0.1:{free_port()}", **as_root)
    assert_two_ranks_agreed(tmp_path)


@pytest.mark.slow
@pytest.mark.matrix
def test_two_ranks_through_a_torchrun_restart(tmp_path):
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--no-python"
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    program = sys.executable, "-c", code_to_call(tune_as_a_rank, {"folder": tmp_path})
    run(*launcher, *address, *program, AUTOPATCH_STORE=f"tcp://127.0.0.1:{free_port()}")
    assert_two_ranks_agreed(tmp_path)


def resolve_node_to(address):
    stock = socket.getaddrinfo
    socket.getaddrinfo = lambda host, *args, **kwargs: stock(address if host == "node-0" else host, *args, **kwargs)


@pytest.mark.parametrize(("tasks", "warnings"), [("2(x2)", 1), ("4", 0)])
def test_rank_0_says_when_other_hosts_cannot_reach_its_address(tasks, warnings, caplog):
    resolve_node_to("127.0.1.1")
    slurm = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_TASKS_PER_NODE": tasks}
    restart(AUTOPATCH_STORE=f"tcp://node-0:{(port := free_port())}", **slurm)
    assert ["loopback address 127.0.1.1" in message for message in messages(caplog)] == [True] * warnings
    assert stores._server is not None
    with pytest.raises(ConnectionRefusedError):  # it listens on that address alone
        socket.create_connection(("127.0.0.1", port))


def test_a_name_with_only_an_ipv6_address():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    resolve_node_to("::1")
    restart(AUTOPATCH_STORE=f"tcp://node-0:{(port := free_port())}", AUTOPATCH_RANK=0)
    with socket.socket(socket.AF_INET6) as client:
        assert client.connect_ex(("::1", port)) == 0


def test_a_step_that_is_larger_than_the_preserved_job_size():
    restart(AUTOPATCH_RANKS="spmd", SLURM_PROCID=5, SLURM_NTASKS=2, SLURM_STEP_NUM_TASKS=8)
    assert ranks.rank() == 5
    assert ranks.world_size() == 8
    assert states()["rank-store"] == "applied"


UNDER_SRUN = {"SLURM_PROCID": 0, "SLURM_NTASKS": 1, "SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_TASKS_PER_NODE": 1}
EIGHT_TASKS = {"SLURM_NTASKS": 8, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}


@pytest.mark.harmless
@pytest.mark.parametrize(
    ("variables", "rank", "world_size", "on_host"),
    [
        (UNDER_SRUN | {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_SIZE": 8}, 5, 8, 8),
        (UNDER_SRUN | {"RANK": 0, "WORLD_SIZE": 8, "LOCAL_SIZE": 8}, 0, 8, 8),
        (UNDER_SRUN | {"RANK": 0, "WORLD_SIZE": 4}, 0, 4, 4),
        (EIGHT_TASKS | {"PMIX_RANK": 6, "SLURM_PROCID": 6}, 6, 8, 4),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_TASKS_PER_NODE": 8}, 0, 1, 1),
    ],
    ids=["srun -n1 deepspeed", "its rank 0", "a launcher with no count for the host", "srun --mpi=pmix", "sbatch"],
)
def test_all_three_numbers_come_from_one_launcher(variables, rank, world_size, on_host):
    restart(**variables)
    assert ranks.rank() == rank
    assert ranks.world_size() == world_size
    assert ranks.on_host() == on_host
