"""What waits for another thread's graph capture. Only the device is simulated."""

import pytest
import torch
from support import Pause, Task, on_thread, restart
from torch_support import tuned

pytestmark = pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch has no accelerator.Graph")


def capturing():
    class Graph(torch.accelerator.Graph):
        __init__ = capture_begin = capture_end = lambda self: None

    vars(torch.accelerator).update(dict.fromkeys(("synchronize", "empty_cache", "empty_host_cache"), int))
    torch.accelerator.current_device_index = lambda: 0
    return Graph.__new__(Graph)  # its constructor needs a device


def capture(body):
    with capturing():
        body()


def test_a_tuning_waits_for_the_capture_of_an_accelerator_graph():
    pause, kernel = Pause(), tuned()
    capturer = Task(capture, pause)
    with pause:
        tuning = Task(kernel.run, None, 1).until_blocked()
        assert kernel.timed == []
    capturer.result()
    assert tuning.result() == 32


def test_a_synchronize_waits_for_a_capture_that_has_outlasted_a_later_one():
    torch._C._cuda_synchronize = int
    restart()
    pause = Pause()
    capturer = Task(capture, lambda: (on_thread(capture, int), pause()))
    with pause:
        synchronize = Task(torch._C._cuda_synchronize).until_blocked()
        assert not synchronize.done()
    capturer.result()
    assert synchronize.result() == 0


@pytest.mark.harmless
def test_a_synchronize_of_another_device_does_not_wait():
    torch._C._accelerator_synchronizeDevice = int
    restart()
    pause = Pause()
    capturer = Task(capture, pause)
    with pause:
        assert on_thread(torch._C._accelerator_synchronizeDevice, 1) == 1
    capturer.result()
