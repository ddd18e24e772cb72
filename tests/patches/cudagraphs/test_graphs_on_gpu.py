"""mode="reduce-overhead" from many threads, on a real GPU."""

import copy
import gc
import json
import queue
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest
import sample_kernels
import torch
import triton
from sample_ops import REQUEST, scaled
from support import LONGEST_PROCESS, Pause, Task, call, on_thread, restart, result_once_gone, states, together
from torch._inductor import cudagraph_trees
from torch_support import TORCH

from autopatch.core import versions

pytestmark = pytest.mark.gpu(TORCHINDUCTOR_COMPILE_THREADS=1)


def graphed(function, **options):
    return torch.compile(function, mode="reduce-overhead", **options)


def full(value, *shape):
    return torch.full(shape or (64,), float(value), device="cuda")


def count_recordings():
    def counted(*args, **kwargs):
        recordings.append(None)
        return init(*args, **kwargs)

    recordings, init, cudagraph_trees.CUDAGraphNode.__init__ = [], cudagraph_trees.CUDAGraphNode.__init__, counted
    return recordings


def broken_in_two(x):
    first = x + 1
    torch._dynamo.graph_break()
    return (x * 2) @ torch.eye(x.shape[1], device="cuda") + first


@pytest.mark.parametrize("start", ["cold", "warmed on main", "own streams"])
def test_a_pool_serves_two_models_and_two_shapes(start):
    def request(number):
        model, reference = models[number % 2]
        with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream() if start == "own streams" else None):
            x = full(number % 97, 4 + number // 2 % 2, 16)
            answer = model(x), reference(x)
            torch.cuda.current_stream().synchronize() if start == "own streams" else None
            return answer

    layers = torch.nn.Linear(16, 16), torch.nn.Unflatten(1, (1, 16)), torch.nn.Conv1d(1, 2, 3)
    net = torch.nn.Sequential(*layers).cuda()
    models = [(graphed(net, dynamic=False), net), (graphed(broken_in_two, dynamic=True), broken_in_two)]
    for number in range(16 if start == "warmed on main" else 0):
        request(number)
    for got, expected in list(ThreadPoolExecutor(8).map(request, range(2000))):
        torch.testing.assert_close(got, expected, atol=0.1, rtol=1e-2)


@pytest.mark.parametrize("options", [{"mode": "reduce-overhead"}, {"backend": "cudagraphs"}], ids=str)
def test_a_cold_pools_first_worker_loses_no_answer(options):
    function, pool = torch.compile(lambda x: x + 1, **options), ThreadPoolExecutor(1)
    answers = [pool.submit(function, full(value)).result() for value in range(6)]
    assert [answer[0].item() for answer in answers] == [1, 2, 3, 4, 5, 6]


def test_the_first_callers_output_survives_other_threads_calls_and_a_reset():
    function, before = graphed(lambda x: x + 1), torch.cuda.memory_reserved()
    for _ in range(4):
        mine = function(full(1, 2**24))
    theirs = [on_thread(function, full(value, 2**24)) for value in range(5)]
    on_thread(torch.compiler.reset)
    gc.collect(), torch.cuda.empty_cache()
    scribbles = [full(-1, 2**24) for _ in range(8)]
    assert [output.mean().item() for output in (mine, *theirs)] == [2, 1, 2, 3, 4, 5]
    del mine, theirs, scribbles
    gc.collect(), torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 2**25


@pytest.mark.harmless
def test_one_thread_gets_no_copy():
    function = graphed(lambda x: x + 1)
    addresses = [function(full(value)).data_ptr() for value in range(3)]
    kept = function(full(3))
    assert function(full(4)).data_ptr() == addresses[-1]
    assert kept.data_ptr() == addresses[-1]


def test_threads_that_come_and_go_add_no_memory_and_no_recording():
    function, recordings, sizes = graphed(lambda x: x @ x), count_recordings(), []
    for value in range(300):
        assert (
            result_once_gone(Task(function, full(value % 8, 256, 256)), LONGEST_PROCESS)[0, 0] == 256 * (value % 8) ** 2
        )
        sizes.append((torch.cuda.memory_reserved(), len(recordings)))
    assert sizes[10] == sizes[-1]


def test_a_new_thread_records_a_convolution_that_an_ended_one_warmed_up():
    torch.backends.cudnn.benchmark = True
    net, x = torch.nn.Conv2d(4, 8, 3).cuda().requires_grad_(False), full(1, 2, 4, 16, 16)
    function, recordings = graphed(net), count_recordings()
    for _ in range(4):
        torch.testing.assert_close(result_once_gone(Task(function, x), LONGEST_PROCESS), net(x), atol=1e-2, rtol=1e-2)
    assert len(recordings) == 1


@pytest.mark.parametrize("hand_over", ["a queue", "a future"])
def test_a_slow_reader_on_another_stream_gets_its_own_answer(hand_over):
    def make(value):
        output = function(full(value, 2**20))
        (made := torch.cuda.Event()).record()
        return output, made

    def serve():
        for value in range(count):
            answers.put(make(value))
            is_reading.acquire()

    def load():
        while len(copies) < count:
            other(full(0, 512, 512)).sum().item()

    function, other, count, copies = graphed(lambda x: x + 1), graphed(lambda x: x @ x), 60, []
    answers, is_reading, pool, side = queue.Queue(), threading.Semaphore(0), ThreadPoolExecutor(1), torch.cuda.Stream()
    function(full(0, 2**20)), other(full(0, 512, 512))
    workers = [Task(load), *([Task(serve)] if hand_over == "a queue" else [])]
    for value in range(count):
        output, made = (
            answers.get(timeout=LONGEST_PROCESS) if hand_over == "a queue" else pool.submit(make, value).result()
        )
        with torch.cuda.stream(side):
            made.wait()
            torch.cuda._sleep(20_000_000)  # so this read has the address long before it runs
            copies.append((output, output.clone()))
        is_reading.release()
    [worker.result() for worker in workers], torch.cuda.synchronize()
    assert [copy.unique().tolist() for _, copy in copies] == [[value + 1] for value in range(count)]


@pytest.mark.harmless
@pytest.mark.skipif(TORCH < (2, 13), reason="older releases cannot move an output, so workers get copies")
def test_one_worker_gets_no_copy_and_skips_no_graph():
    def updates_in_place(x):
        hidden = x.sin()
        torch._dynamo.graph_break()
        return hidden.add_(1)

    function, pool = graphed(updates_in_place), ThreadPoolExecutor(1)
    addresses = [pool.submit(lambda: function(full(0)).data_ptr()).result() for _ in range(6)]
    assert len(set(addresses[2:])) == 1
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.harmless
def test_a_cache_bundle_from_stock_hits(tmp_path):
    call(save_or_load_a_bundle, {"path": tmp_path / "bundle"}, AUTOPATCH=0, TORCHINDUCTOR_CACHE_DIR=tmp_path / "a")
    child = call(save_or_load_a_bundle, {"path": tmp_path / "bundle"}, TORCHINDUCTOR_CACHE_DIR=tmp_path / "b")
    assert child.stdout.split()[-2:] == ["1", "0"]


def save_or_load_a_bundle(path):
    if path.exists():
        torch.compiler.load_cache_artifacts(path.read_bytes())
    graphed(lambda x: x.cos() + 1)(full(0))
    if not path.exists():
        path.write_bytes(torch.compiler.save_cache_artifacts()[0])
    counters = torch._dynamo.utils.counters["inductor"]
    print(counters["fxgraph_cache_hit"], counters["fxgraph_cache_miss"])


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_generate_from_several_threads():
    from transformers import LlamaConfig, LlamaForCausalLM

    def generate(model, token, **options):
        return model.generate(torch.full((1, 4), token, device="cuda"), max_new_tokens=12, do_sample=False, **options)

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=100, eos_token_id=None, pad_token_id=0)).cuda().eval()
    expected = [generate(model, token).tolist() for token in range(1, 4)]
    copies, recordings = [copy.deepcopy(model) for _ in range(3)], count_recordings()
    answers = together(
        3,
        lambda index: [generate(copies[index], index + 1, cache_implementation="static").tolist() for _ in range(3)],
        LONGEST_PROCESS,
    )
    assert answers == [[tokens] * 3 for tokens in expected]
    assert recordings


def test_threads_with_a_model_each_keep_off_each_others_steps():
    def own_model(x):
        first = x + 1
        pause()
        return first * 2 + x

    pause, model, other = (
        torch.compiler.disable(lambda: on_thread(other, full(0))),
        graphed(own_model),
        graphed(torch.neg),
    )
    assert [model(full(value))[0].item() for value in range(5)] == [2, 5, 8, 11, 14]


def train(function, value, steps=6):
    for step in range(steps):
        x = full(value + step).requires_grad_()
        function(x).sum().backward()
        torch.testing.assert_close(x.grad, 2 * x.detach().cos())


def test_training_keeps_its_graphs_on_one_thread_and_after_a_hand_over():
    function, recordings = graphed(lambda x: 2 * x.sin()), count_recordings()
    train(function, 0)
    assert len(recordings) == 2
    for value in (1, 2):
        result_once_gone(Task(train, function, value), LONGEST_PROCESS)
        assert len(recordings) == 2 + 2 * value


def test_each_ended_threads_gradient_stays_right():
    def job(value):
        for _ in range(3):
            x = full(value).requires_grad_()
            function(x).sum().backward()
        return x

    function = graphed(lambda x: 2 * x.sin())
    for x in [result_once_gone(Task(job, value), LONGEST_PROCESS) for value in range(4)]:
        torch.testing.assert_close(x.grad, 2 * x.detach().cos())


@pytest.mark.on_stock("overwritten by a subsequent run")
@pytest.mark.skipif(TORCH < (2, 13), reason="older releases cannot move an output, and copy only in inference")
def test_a_worker_that_trains_keeps_each_steps_loss_and_records_nothing_more():
    def loop():
        outputs = []
        for step in range(80):
            x = full(step / 100).requires_grad_()
            (output := function(x)).backward()
            torch.testing.assert_close(x.grad, x.detach().cos())
            outputs.append(output.detach())
        return outputs

    def plain(x):
        return x.sin().sum()

    function, recordings = graphed(plain), count_recordings()
    outputs = result_once_gone(Task(loop), LONGEST_PROCESS)
    torch.testing.assert_close(outputs, [plain(full(step / 100)) for step in range(80)])
    assert len(recordings) == 2


def test_threads_that_train_one_graph_at_once_get_right_gradients():
    function, recordings = graphed(lambda x: 2 * x.sin()), count_recordings()
    together(6, lambda index: train(function, 10 * index, 100), LONGEST_PROCESS)
    assert len(recordings) == 12


@torch.library.custom_op("tests::pausing", mutates_args=())
def pausing(x: torch.Tensor) -> torch.Tensor:
    return (IN_CAPTURE(x) if torch.cuda.is_current_stream_capturing() else x) + 1


pausing.register_fake(torch.empty_like)
IN_CAPTURE = Pause()


@pytest.mark.parametrize("intruder", ["a tuning", "a synchronize"])
@pytest.mark.parametrize("whose", ["torch.cuda.graph", "inductor"])
def test_another_threads_capture_is_waited_for(whose, intruder):
    def users():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            result = pausing(x)
        graph.replay()
        return result.item()

    x, out, function = full(2, 1), full(0, 1), graphed(lambda x: pausing(x))
    kernel = triton.autotune([triton.Config({"B": b}) for b in (16, 32)], ["n"])(sample_kernels.write_block_size)
    kernel[(1,)](out, 3), function(x), pausing(x)
    capturing = Task(users if whose != "inductor" else lambda: [function(x).item() for _ in range(3)][-1])
    with IN_CAPTURE:
        waiting = Task(kernel[(1,)], out, 2) if intruder == "a tuning" else Task(torch.cuda.synchronize)
        waiting.until_blocked()
    assert capturing.result() == 3
    assert waiting.exception(LONGEST_PROCESS) is None


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_a_threaded_http_server():
    from transformers import GPT2Config, GPT2Model

    def embed(model, token):
        with torch.no_grad():
            return model(torch.full((1, 8), token, device="cuda")).last_hidden_state[0, -1]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = embed(compiled, int(self.path[1:])).tolist()
            self.send_response(200), self.end_headers(), self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *args):
            pass

    def ask(token):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return torch.tensor(json.load(direct.open(f"http://127.0.0.1:{server.server_port}/{token}")))

    model = GPT2Model(GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=100, use_cache=False)).cuda().eval()
    expected = [embed(model, token).cpu() for token in range(100)]
    compiled, server = graphed(model), ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for number, answer in enumerate(ThreadPoolExecutor(8).map(ask, [*range(100)] * 5)):
        torch.testing.assert_close(answer, expected[number % 100], atol=1e-3, rtol=1e-3)


@pytest.mark.harmless
def test_a_custom_op_reads_each_new_threads_own_state():
    def request(scale):
        REQUEST.scale = scale
        return [function(full(0))[0].item() for _ in range(3)]

    function, sizes = graphed(lambda x: scaled(x + 1)), []
    for scale in range(12):
        assert result_once_gone(Task(request, scale), LONGEST_PROCESS) == [scale] * 3
        gc.collect(), torch.cuda.empty_cache()
        sizes.append(len([value for value in gc.get_objects() if type(value) is cudagraph_trees.CUDAGraphNode]))
    assert max(sizes) <= 1


@pytest.mark.on_stock("overwritten by a subsequent")
@pytest.mark.parametrize("stages", [1, 2])
def test_a_loop_that_keeps_its_outputs_gets_right_ones_and_soon_stops_synchronizing(stages):
    def loop(values):
        kept = []
        for value in values:
            torch.compiler.cudagraph_mark_step_begin()
            outputs = first(full(value, 8, 8))
            kept.append((*outputs, second(outputs[0]) if stages == 2 else outputs[0] * 3))
        return kept

    def work():
        early = loop(range(10))
        synchronize, torch.accelerator.synchronize = torch.accelerator.synchronize, None  # a call would raise
        late = loop(range(10, 110))
        torch.accelerator.synchronize = synchronize
        return early + late

    first, second = graphed(lambda x: (x + 1, (x * 2).t(), (x - 1).half())), graphed(lambda x: x * 3)
    for value, outputs in enumerate(on_thread(torch.no_grad()(work))):
        assert [output[0, 0].item() for output in outputs] == [value + 1, 2 * value, value - 1, 3 * value + 3]
        assert outputs[1].stride() == (1, 8)


@pytest.mark.on_stock("overwritten by a subsequent|_is_key_in_tls")
def test_on_an_untested_release_a_workers_outputs_are_copies():
    versions.TESTED["torch"] = versions.Span("torch", "2.8", "2.8")  # as if this release were newer than our tests
    restart()
    function = graphed(lambda x: x + 1)
    outputs = on_thread(torch.no_grad()(lambda: [function(full(value)) for value in range(6)]))
    assert states()["cudagraph-sharing"] == "declined"
    assert [output[0].item() for output in outputs] == [1, 2, 3, 4, 5, 6]
