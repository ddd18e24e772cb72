"""Beside other libraries. Those that are not installed are skipped: they are in the `neighbours` extra."""

import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from support import LONG, TRITON_ENABLES_THE_GIL, call, code_to_call, on_thread, python, run, states
from torch._dynamo import config
from torch_support import Backend, new_function, per_context, tuned

import autopatch

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


def limit():
    return config.recompile_limit


def all_works():
    assert "applied" in states().values() and "declined" not in states().values()
    config.recompile_limit, backend = 84, Backend(limit)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.compile(new_function(), backend=backend), torch.ones(1)).result() == 2
        with config.patch(recompile_limit=5):
            assert on_thread(limit) == 5
            assert pool.submit(limit).result() == 5
        assert backend.seen == [84]
        assert pool.submit(tuned().run, None, 1).result() == 32


def in_order(theirs_first, instrument):
    autopatch.uninstall()
    for step in (instrument, autopatch.install)[:: 1 if theirs_first else -1]:
        step()
    all_works()


@needs("opentelemetry")
@pytest.mark.parametrize("theirs_first", [True, False])
def test_opentelemetry(theirs_first):
    from opentelemetry import context

    instrumentor = pytest.importorskip("opentelemetry.instrumentation.threading").ThreadingInstrumentor()
    in_order(theirs_first, instrumentor.instrument)
    context.attach(context.set_value("trace", 7))
    with config.patch(recompile_limit=5):
        assert ThreadPoolExecutor(1).submit(context.get_value, "trace").result() == 7
    assert on_thread(context.get_value, "trace") == 7
    instrumentor.uninstrument()
    all_works()


@needs("sentry_sdk")
@pytest.mark.parametrize("theirs_first", [True, False])
def test_sentry(theirs_first):
    import sentry_sdk
    from sentry_sdk.integrations.threading import ThreadingIntegration

    # An empty DSN sends nothing anywhere.
    options = {"dsn": "", "default_integrations": False, "integrations": [ThreadingIntegration()]}
    in_order(theirs_first, lambda: sentry_sdk.init(**options))
    sentry_sdk.set_tag("tenant", "a")
    with config.patch(recompile_limit=5):
        assert on_thread(lambda: sentry_sdk.get_isolation_scope()._tags) == {"tenant": "a"}


@needs("coverage")
def test_coverage(tmp_path):
    (tmp_path / "app.py").write_text(code_to_call(all_works))
    run(sys.executable, "-m", "coverage", "run", "--include=app.py", "app.py", cwd=tmp_path)
    assert "100%" in run(sys.executable, "-m", "coverage", "report", cwd=tmp_path).stdout


@needs("xdist")
def test_pytest_xdist(tmp_path):
    (tmp_path / "test_app.py").write_text(f"def test_app(): {code_to_call(all_works)}")
    assert "1 passed" in run(sys.executable, "-m", "pytest", "-n1", cwd=tmp_path).stdout


@needs("ipykernel")
def test_jupyter(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(2 * LONG)
    # Each cell runs in an asyncio task of its own.
    for cell in (code_to_call(all_works), f"from {__name__} import *; assert on_thread(limit) == limit() == 84"):
        reply = client.execute_interactive(cell, timeout=3 * LONG)["content"]
        assert reply["status"] == "ok", reply
    manager.shutdown_kernel(now=True)


@needs("flask")
@per_context
def test_flask_requests_see_the_limit_and_never_each_other():
    import flask
    from werkzeug.serving import make_server

    app, pool = flask.Flask("app"), ThreadPoolExecutor(1)
    pool.submit(int).result()

    @app.get("/<int:value>")
    def handle(value):
        with config.patch(accumulated_recompile_limit=value):
            task = pool.submit(lambda: [limit(), config.accumulated_recompile_limit, flask.has_request_context()])
        return repr(task.result())

    config.recompile_limit, server = 84, make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for value in (1, 2):
        assert direct.open(f"http://127.0.0.1:{server.port}/{value}").read().decode() == f"[84, {value}, False]"


@needs("grpc")
@per_context
@pytest.mark.fresh
def test_grpc():
    import grpc

    server = grpc.server(ThreadPoolExecutor(2))
    method = grpc.unary_unary_rpc_method_handler(lambda request, context: bytes([limit()]))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("App", {"Limit": method})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    config.recompile_limit = 84
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        assert channel.unary_unary("/App/Limit")(b"", timeout=LONG) == bytes([84])
    server.stop(0).wait()


@needs("transformers")
@per_context
def test_transformers_threaded_streamer():
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, TextIteratorStreamer

    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_layer=1, n_head=1, n_embd=8)).eval()
    arguments = {"input_ids": torch.tensor([[2000]]), "max_new_tokens": 12, "use_cache": False, "pad_token_id": 0}
    expected = tokenizer.decode(model.generate(**arguments)[0])
    config.recompile_limit, backend, streamer = 84, Backend(), TextIteratorStreamer(tokenizer, timeout=2 * LONG)
    model.transformer.h[0].mlp.compile(backend=backend, dynamic=False)
    threading.Thread(target=model.generate, kwargs={**arguments, "streamer": streamer}).start()
    assert "".join(streamer) == expected
    assert len(backend.graphs) == 12


class Limits(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        compiled = torch.compile(new_function(), backend="eager")
        return on_thread(limit), compiled(torch.ones(())).item(), tuned().run(None, 1)


@pytest.mark.fresh(AUTOPATCH_RECOMPILE_LIMIT=20)
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(method):
    all_works()
    loader = torch.utils.data.DataLoader(Limits(), batch_size=None, num_workers=2, multiprocessing_context=method)
    assert list(loader) == [[84, 2, 32]] * 2


@needs("cloudpickle")
@pytest.mark.harmless
def test_cloudpickle_to_a_process_without_autopatch(tmp_path):
    import cloudpickle

    def load():
        config.recompile_limit = 84
        return torch.compile(torch.nn.ReLU(), backend="eager")

    things = [
        on_thread(load),
        torch.compiler,
        torch._dynamo.optimize,
        threading.Thread.start,
        ThreadPoolExecutor.submit,
    ]
    (tmp_path / "things").write_bytes(cloudpickle.dumps(things))
    code = "import pickle, torch; print(pickle.load(open('things', 'rb'))[0](torch.ones(1)).item())"
    assert python(code, cwd=tmp_path, AUTOPATCH=0).stdout == "1.0\n"


@pytest.mark.harmless
@pytest.mark.parametrize("strict", [True, False])
def test_export_on_a_worker(strict):
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU()), torch.ones(3, 2)
    exported = on_thread(lambda: torch.export.export(model, (x,), strict=strict))
    assert torch.equal(exported.run_decompositions().module()(x), model(x))


def test_warnings_as_errors_in_development_mode():
    # torch's own deprecation warnings are not ours to mend.
    flags = "-X", "dev", "-W", "error", "-W", "ignore::DeprecationWarning:torch.jit._script"
    assert call(all_works, {}, *flags, "-W", TRITON_ENABLES_THE_GIL).stderr == ""
