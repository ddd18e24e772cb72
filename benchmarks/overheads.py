"""What recording adds to a compile, and what checking cache files adds to a healthy warm start.

Both are far below the noise between two runs, so each is the time in our functions over the time of the rest.
"""

import tempfile
import time

from .measure import OURS, call, show


def ratio_for(functions, work):
    spent = []

    def timed(function):
        def run(*args, **kwargs):
            began = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                spent.append(time.perf_counter() - began)

        return run

    for module, name in functions:
        setattr(module, name, timed(getattr(module, name)))
    began = time.perf_counter()
    work()
    total = time.perf_counter() - began
    assert spent
    return total / (total - sum(spent))


def recording(contender):
    """The smallest compile that there is."""
    import torch._dynamo

    from autopatch.patches.dynamo import limit_report

    def compile_again():
        for size in range(2, 52):
            function(torch.ones(size))

    torch._dynamo.config.recompile_limit = 64
    function = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    function(torch.ones(1))
    steps = (limit_report.Compile, "begin"), (limit_report.Compile, "_end")
    return ratio_for(steps, compile_again)


def first_call(contender):
    import torch._inductor.codecache

    from autopatch.core import cache_files
    from autopatch.patches.inductor.inductor_cache_io import damaged_files

    model = torch.compile(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8)))
    checks = (cache_files, "is_damaged"), (damaged_files, "rewrite_if_cut_off")
    return ratio_for(checks, lambda: model(torch.ones(4, 8)))


def main():
    show("a compile of x + 1, with recording to without", call(recording, OURS), 1.01)
    with tempfile.TemporaryDirectory() as cache:
        _, warm = (call(first_call, OURS, TORCHINDUCTOR_CACHE_DIR=cache) for _ in range(2))
    show("first call from inductor's cache, with checks to without", warm, 1.01)
