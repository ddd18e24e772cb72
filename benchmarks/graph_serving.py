"""mode="reduce-overhead": on the main thread, on one dedicated worker, from a pool, and from a thread for each request.

The processes of a group compile at once, and are then measured one pair at a time.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch import nn

from .measure import OURS, STOCK, call, serve, show_all, start_all, take_turns
from .warm_model import fill_caches, gpt2


def graphed(function):
    return torch.compile(function, mode="reduce-overhead")


def stack(count, width, dtype=torch.half):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width)) for _ in range(count)]
    return nn.Sequential(*blocks).to("cuda", dtype)


def rows(count, width, dtype=torch.half):
    return torch.randn(count, width, device="cuda", dtype=dtype)


def layers():
    """Each of 24 is compiled by itself."""
    model, x = stack(24, 1024), rows(64, 1024)
    for layer in model:
        layer.forward = graphed(layer.forward)
    return lambda: model(x)


def mutates():
    """After a graph break, the second graph updates the first one's output in place."""

    def model(x):
        hidden = x.sin()
        torch._dynamo.graph_break()
        return hidden.add_(tail(hidden))

    tail, x, fast = stack(24, 256), rows(8, 256), graphed(model)
    return lambda: fast(x)


def logits():
    """An output of 2 GB."""
    head, x = graphed(nn.Linear(256, 128_000).cuda().half()), rows(8192, 256)
    return lambda: head(x)


def train():
    @torch.enable_grad()
    def step():
        optimizer.zero_grad()
        fast(x).square().mean().backward()
        optimizer.step()

    model, x = stack(8, 256, torch.float), rows(32, 256, torch.float)
    fast, optimizer = graphed(model), torch.optim.SGD(model.parameters(), 0.01)
    return step


def decode():
    """32 tokens from a four-layer Llama with a static cache."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=None, pad_token_id=0)).cuda().half().eval()
    ids = torch.randint(1, 500, (1, 8), device="cuda")
    return lambda: model.generate(ids, max_new_tokens=32, do_sample=False, cache_implementation="static")


def pin_to_one_core():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ by more than the contenders do


def footprint():
    return {
        "MB": torch.cuda.max_memory_reserved() >> 20,
        "skips": torch._dynamo.utils.counters["inductor"]["cudagraph_skips"],
    }


def one_worker(contender, name):
    def step():
        torch.compiler.cudagraph_mark_step_begin()
        work()
        torch.cuda.synchronize()

    @torch.no_grad()
    def run():
        nonlocal work
        work = globals()[name]()
        for _ in range(6):
            step()
        pin_to_one_core()
        serve({f"one worker, {name}": lambda: nullcontext(step)})

    work = None
    ThreadPoolExecutor(1).submit(run).result()
    return footprint()


def main_thread(contender):
    model, ids = gpt2(mode="reduce-overhead"), torch.ones(1, 16, dtype=torch.long, device="cuda")
    for _ in range(4):
        model(ids)
    pin_to_one_core()
    serve({"the main thread alone, GPT-2": lambda: nullcontext(lambda: model(ids)[0, 0, 0].item())})


def many_threads(contender, name):
    """Returns how many answers were wrong or raised."""

    def model(x):
        if name == "graph breaks":
            x = net[0](x)
            torch._dynamo.graph_break()
            x = x + net[1](x)
            torch._dynamo.graph_break()
        return net(x)[:2, :8].float()

    def check(number, output):
        try:
            faults.append(not torch.allclose(output().cpu(), expected[number % 5], atol=0.1))
        except RuntimeError:
            faults.append(True)

    @torch.no_grad()
    def answer(number):
        if contender == STOCK and name == "against a lock and a clone":
            with lock:
                return fast(inputs[number % 5]).clone()
        return fast(inputs[number % 5])

    def requests():
        if name == "a thread for each request":
            for number in range(100):
                (thread := threading.Thread(target=check, args=(number, lambda n=number: answer(n)))).start()
                thread.join()
        elif name == "read by another thread":
            for number, future in enumerate([pool.submit(answer, number) for number in range(100)]):
                check(number, future.result)
        else:
            list(pool.map(lambda number: check(number, lambda: answer(number)), range(100)))

    net, inputs, faults = stack(12, 512), [rows(16, 512) for _ in range(5)], []
    fast, lock, pool = graphed(model), threading.Lock(), ThreadPoolExecutor(8)
    with torch.no_grad():
        expected = [model(x).cpu() for x in inputs]
    for number in range(4):
        answer(number)
    requests(), requests()
    serve({f"100 requests, {name}": lambda: nullcontext(requests)})
    return {"faults": sum(faults), "of": len(faults)}


CROWDS = {
    "against a lock and a clone": 1,
    "graph breaks": 1,
    "a thread for each request": 0.2,
    "read by another thread": None,
}


def measure(runs):
    for started, _, _ in runs:
        started.wait_until_ready()
    for started, target, rounds in runs:
        results = take_turns(started, rounds)
        show_all(results, dict.fromkeys(results, target))
        if any(started.returned.values()):
            print(f"    {started.returned}")


def short_steps():
    """Python takes most of these steps' time. Two processes can differ by a tenth in that, so we start five pairs."""
    runs = [(start_all(one_worker, [OURS], 5, name), 1.05, 15) for name in ("layers", "mutates")]
    runs += [(start_all(many_threads, [OURS], 5, name), CROWDS[name], 7) for name in list(CROWDS)[:2]]
    measure(runs)


def other_steps():
    runs = [(start_all(one_worker, [OURS], 2, name), 1.05, 30) for name in ("logits", "train", "decode")]
    runs += [(start_all(many_threads, [OURS], 1, name), CROWDS[name], 15) for name in list(CROWDS)[2:]]
    call(fill_caches, STOCK, "reduce-overhead")
    runs.append((start_all(main_thread, [OURS], 3), 1.01, 60))
    measure(runs)


def main():
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    short_steps(), other_steps()
