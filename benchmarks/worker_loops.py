"""CUDA graph loops on a dedicated worker, as people write them: the last output is still bound at the next call.

autopatch must copy such an output. So the yardstick is stock with one batched copy after each call.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch import nn

from .graph_serving import footprint, graphed, pin_to_one_core, rows
from .measure import OURS, STOCK, serve, show, start_all, take_turns

ONE_COPY = "one copy"
STEPS = 20  # in each timed call
mark = torch.compiler.cudagraph_mark_step_begin


def mlp(depth, width):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))).cuda().half()


def hidden_states():
    """A model returns each of its 24 layers' outputs."""

    @graphed
    def model(x):
        return [x := layer(x) for layer in layers]

    layers, x = mlp(24, 512), rows(32, 512)
    while True:
        states = model(x)
        yield states[-1].cpu()


def two_stages():
    """One graph feeds the next."""
    encoder, decoder, x = graphed(mlp(6, 1024).forward), graphed(mlp(7, 1024).forward), rows(512, 1024)
    while True:
        mark()
        encoded = encoder(x)
        _decoded = decoder(encoded)
        yield


def pipelined():
    """The worker resolves the last batch's futures while the GPU runs this one."""
    model, x = graphed(mlp(12, 2048)), rows(512, 2048)
    slots = [(torch.empty(512, 8, dtype=torch.half, pin_memory=True), torch.cuda.Event()) for _ in range(2)]
    while True:
        (host, copied), (last_host, last_copied) = slots
        output = model(x)
        host.copy_(output[:, :8], non_blocking=True)
        copied.record()
        last_copied.synchronize()
        for answer in last_host[:16].tolist():
            Future().set_result(answer)
        slots.reverse()
        yield


def denoise():
    """Two calls in each step, and no synchronize."""
    model, latents = graphed(mlp(12, 1024)), rows(1024, 1024)
    while True:
        mark()
        with_prompt, without = model(latents), model(latents * 0.5)
        latents = latents - 0.01 * (without + 7 * (with_prompt - without))
        yield


def logits():
    """An output of 1 GB."""
    head, x = graphed(nn.Linear(1024, 128_000).cuda().half()), rows(4096, 1024)
    while True:
        scores = head(x)
        yield scores[-1].argmax().item()


LOOPS = hidden_states, two_stages, pipelined, denoise, logits


def copy_each_output():
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    def run_and_copy(*args, **kwargs):
        outputs = stock_run(*args, **kwargs)
        return list(torch._foreach_clone(outputs))

    stock_run, CUDAGraphTreeManager.run = CUDAGraphTreeManager.run, run_and_copy


def on_a_worker(contender, name):
    def steps():
        for _ in range(STEPS):
            next(loop)
        torch.cuda.synchronize()

    @torch.no_grad()
    def work():
        steps()
        pin_to_one_core()
        serve({name: lambda: nullcontext(steps)})

    if contender == ONE_COPY:
        copy_each_output()
    loop = globals()[name]()
    ThreadPoolExecutor(1).submit(work).result()
    return footprint()


def main(others=(ONE_COPY,), processes=3):
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    groups = {loop.__name__: start_all(on_a_worker, [OURS, *others], processes, loop.__name__) for loop in LOOPS}
    for started in groups.values():
        started.wait_until_ready()
    for name, started in groups.items():
        results = take_turns(started, rounds=15)[name]
        for contender in (OURS, *others):
            ratio, time = results[contender]
            target = round(1.05 * results[ONE_COPY][0], 2) if contender == OURS else None
            note = f"{time / STEPS:.0f} against {results[STOCK][1] / STEPS:.0f} µs"
            show(f"{name}: {contender}", ratio, target, note)
        print(f"    {started.returned}")
