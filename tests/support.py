"""Threads, rendezvous and interpreters for the tests. Imports neither torch nor Triton."""

import faulthandler
import os
import pickle
import queue
import re
import socket
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import autopatch

ROOT = Path(__file__).resolve().parents[1]
LONG = 30  # for what must happen; a passing test never waits this out
LONGEST_PROCESS = 900
TRITON_ENABLES_THE_GIL = "ignore:The global interpreter lock:RuntimeWarning"  # a -W filter for free-threaded Python
THREADS_INHERIT = bool(getattr(sys.flags, "thread_inherit_context", 0))  # a copy of their starter's context, there

# For `on_stock` marks.
NOTHING_REPORTED = "list index out of range|not enough values to unpack"  # the test reads an entry that is not there
TUNER_RACE = "'NoneType' object is not a mapping|KeyError: 'x'"


def release(package):
    return tuple(map(int, re.findall(r"\d+", version(package))[:2]))


class Task(Future):
    """Runs a function on a new thread."""

    def __init__(self, function, *args, name=None):
        super().__init__()
        self.thread = threading.Thread(target=self._run, args=(function, *args), name=name, daemon=True)
        self.thread.start()

    def _run(self, function, *args):
        try:
            self.set_result(function(*args))
        except BaseException as error:
            self.set_exception(error)

    def result(self, timeout=LONG):
        if not wait([self], timeout).done:
            faulthandler.dump_traceback(sys.__stderr__)
        return super().result(0)

    def until_blocked(self):
        """Return once the task has ended, or waits, as it does at a lock."""
        wait_until(lambda: self.done() or is_blocked(self.thread))
        return self


def is_blocked(thread):
    """Whether it sleeps at one place for 25 ms. It may wake now and then, to poll."""

    def sleeping_place():
        time.sleep(0.001)
        with suppress(OSError, KeyError):  # it has ended
            state = Path(f"/proc/self/task/{native_id}/stat").read_text().rpartition(")")[2].split()[0]
            frame = sys._current_frames()[thread.ident]
            return (id(frame), frame.f_lasti) if state == "S" else None

    native_id = os.getpid() if thread is threading.main_thread() else thread.native_id
    first = sleeping_place()
    return first is not None and sum(sleeping_place() == first for _ in range(25)) >= 22


def on_thread(function, *args, name=None):
    return Task(function, *args, name=name).result()


def _by_executor():
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()
    return lambda function: pool.submit(function).result(LONG)


def _by_queue():
    """To a thread that is running already, and that nothing ties to the caller."""

    def serve():
        while True:
            function, future = jobs.get()
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    def hand_over(function):
        jobs.put((function, future := Future()))
        return future.result(LONG)

    jobs = queue.SimpleQueue()
    threading.Thread(target=serve, daemon=True).start()
    return hand_over


# Each makes a function that has another thread call its argument, and waits for the result.
HELPERS = {"thread": lambda: on_thread, "pool": _by_executor, "queue": _by_queue}


def together(count, function, timeout=LONG):
    """Call function(0) to function(count - 1) on threads that start at one moment."""
    line = threading.Barrier(count)
    tasks = [Task(lambda index: (line.wait(), function(index))[1], index) for index in range(count)]
    return [task.result(timeout) for task in tasks]


def wait_until(condition, timeout=LONG):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.001)


def result_once_gone(task, timeout=LONG):
    """C++ thread-locals are destroyed after `join` has returned."""
    result = task.result(timeout)
    wait_until(lambda: not Path(f"/proc/self/task/{task.thread.native_id}").exists())
    return result


class Pause:
    """The first thread to call it stops there, and stays until the `with` block ends."""

    def __init__(self):
        self.first = threading.Lock()
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self, value=None):
        if self.first.acquire(blocking=False):
            self.reached.set()
            assert self.released.wait(2 * LONG)
        return value

    def __enter__(self):
        assert self.reached.wait(LONG), "the pause was never reached"

    def __exit__(self, *exception):
        self.released.set()


def restart(**variables):
    """Start autopatch again in this process with other variables, which is quicker than a new interpreter."""
    autopatch.uninstall()
    os.environ.update({name: str(value) for name, value in variables.items()})
    autopatch.install()


def states():
    return {patch.name: patch.state for patch in autopatch.status()}


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "autopatch"]


def environment(**variables):
    """Ours, with these changes; None removes a variable."""
    return {name: str(value) for name, value in {**os.environ, **variables}.items() if value is not None}


def run(*command, check=True, cwd="/", **variables):
    child = subprocess.run(
        command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=LONGEST_PROCESS
    )
    assert not (check and child.returncode), f"exit status {child.returncode}\n{child.stdout}\n{child.stderr}"
    return child


def python(code, *flags, **options):
    return run(sys.executable, *flags, "-c", textwrap.dedent(code), **options)


def code_to_call(function, arguments=None):
    module, data = function.__module__, pickle.dumps(arguments or {})
    return f"import pickle, {module}; {module}.{function.__name__}(**pickle.loads({data!r}))"


def call(function, arguments=None, *flags, **options):
    """Run a function of a test module in a new interpreter."""
    return python(code_to_call(function, arguments), *flags, **options)


def start(function, arguments=None, **variables):
    """The same, without waiting for it."""
    command = [sys.executable, "-c", code_to_call(function, arguments)]
    return subprocess.Popen(command, env=environment(**variables), stdin=-1, stdout=-1, text=True)


def output_of(child):
    output = child.communicate(timeout=LONGEST_PROCESS)[0]
    assert child.returncode == 0, output
    return output.strip()


def fork(function, *args):
    """Start the function in a fork. Returns a callable that waits for its result."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            outcome = True, function(*args)
        except BaseException:
            outcome = False, traceback.format_exc()
        with open(writing, "wb") as pipe:
            pickle.dump(outcome, pipe)
        os._exit(0)
    os.close(writing)

    def result():
        with open(reading, "rb") as pipe:
            succeeded, value = pickle.load(pipe)
        os.waitpid(pid, 0)
        assert succeeded, value
        return value

    result.pid = pid
    return result


def our_calls(function):
    """The names of autopatch's functions that run during this call."""
    called = []
    package = os.path.dirname(autopatch.__file__) + os.sep

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            called.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return called


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
