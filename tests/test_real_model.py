"""The main job, on sentence-transformers/all-MiniLM-L6-v2 from the Hugging Face hub."""

import json
import socket
import threading
import urllib.request
from contextlib import asynccontextmanager
from importlib.util import find_spec

import pytest
import torch
from support import LONGEST_PROCESS, call, wait_until
from torch_support import Backend, miss_together, per_context

pytestmark = [
    pytest.mark.slow,
    pytest.mark.matrix,
    pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers"),
]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def load():
    """A function from token ids to an embedding, and one that makes the ids of a text of so many words."""
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = (
        AutoModel.from_pretrained(MODEL).eval().requires_grad_(False),
        AutoTokenizer.from_pretrained(MODEL),
    )
    words = "the quick brown fox jumps over the lazy dog and runs far away from home".split()  # noqa: SIM905
    return (
        lambda ids: model(ids).last_hidden_state.mean(1),
        lambda count: tokenizer(" ".join(words[:count]), return_tensors="pt").input_ids,
    )


def serve_twelve_lengths(limit_in_lifespan):
    import fastapi
    import uvicorn

    (embed, tokens), backend, threads = load(), Backend(), set()
    compiled = torch.compile(embed, backend=backend, dynamic=False)

    @asynccontextmanager
    async def lifespan(app):
        if limit_in_lifespan:
            torch._dynamo.config.recompile_limit = 84
        yield

    app = fastapi.FastAPI(lifespan=lifespan)

    @app.get("/embed/{words}")
    def embedding(words: int):  # not async, so it runs on a worker thread
        threads.add(threading.current_thread())
        return compiled(tokens(words)).tolist()

    def client():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            wait_until(lambda: server.started)
            for words in range(1, 13):
                with direct.open(f"http://127.0.0.1:{listener.getsockname()[1]}/embed/{words}") as response:
                    answers[words] = torch.tensor(json.load(response))
        finally:
            server.should_exit = True

    answers, listener = {}, socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    threading.Thread(target=client).start()
    server.run([listener])
    assert threading.main_thread() not in threads
    torch.testing.assert_close(answers, {words: embed(tokens(words)) for words in range(1, 13)})
    print(len(backend.graphs))


@pytest.mark.parametrize(
    ("in_lifespan", "variables", "graphs"),
    [
        pytest.param(True, {}, 12, marks=per_context, id="lifespan"),
        pytest.param(False, {"AUTOPATCH_RECOMPILE_LIMIT": 84}, 12, id="variable"),
        pytest.param(True, {"AUTOPATCH": 0}, 8, marks=[per_context, pytest.mark.harmless], id="stock"),
    ],
)
def test_a_server_compiles_every_length(in_lifespan, variables, graphs):
    assert call(serve_twelve_lengths, {"limit_in_lifespan": in_lifespan}, **variables).stdout == f"{graphs}\n"


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_eight_threads_and_three_new_lengths_give_three_graphs(compiler):
    (embed, tokens), backend = load(), Backend(then=compiler)
    compiled, inputs = torch.compile(embed, backend=backend, dynamic=False), [tokens(words) for words in (3, 5, 8)]
    tasks = miss_together([lambda: [compiled(ids) for ids in inputs]] * 8)
    for task in tasks:
        torch.testing.assert_close(task.result(LONGEST_PROCESS), list(map(embed, inputs)), atol=1e-4, rtol=1e-4)
    assert len(backend.graphs) == 3
    assert len(backend.runs) == 24
