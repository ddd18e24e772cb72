"""Runs docs/example.md and the README's program as they stand."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from importlib.util import find_spec

import pytest
from support import ROOT, THREADS_INHERIT, environment, free_port, python, run, wait_until
from torch_support import per_context


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)\n```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def serve_one_request(command, folder, compiles, **variables):
    """Returns what the server logged after its start."""

    def reported():
        report = folder / re.search(r"REPORT=(\S+)", command)[1]
        return report.exists() and len(json.loads(report.read_text())["events"]) == compiles

    line = f"exec env {command} --host 127.0.0.1 --port {(port := free_port())}"
    with subprocess.Popen(line, shell=True, cwd=folder, env=environment(**variables), stderr=-1, text=True) as server:
        try:
            assert any("Uvicorn running" in log_line for log_line in server.stderr)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{port}/embed?text=hello") as response:
                assert len(json.load(response)) == 384
            wait_until(reported)
        finally:
            server.send_signal(signal.SIGTERM)
            log = server.communicate()[1]
    return log


@pytest.mark.slow
@pytest.mark.on_stock("awaited state never came")
@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_from_a_slow_request_to_a_fixed_server(tmp_path):
    service, fix = blocks("docs/example.md", "python")
    serve, report, serve_again, report_again = blocks("docs/example.md", "sh")
    logged, first_answer, second_answer = blocks("docs/example.md", "text")
    variables = {"BACKEND": "eager", "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}

    def assert_has(text, expected):
        for line in expected.splitlines():
            assert re.search(".*".join(map(re.escape, line.split("..."))), text), f"{line}\n{text}"

    (tmp_path / "service.py").write_text(service)
    assert_has(serve_one_request(serve, tmp_path, 2, **variables), logged)
    assert_has(run("sh", "-c", report, cwd=tmp_path, **variables).stdout, first_answer)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    (tmp_path / "service.py").write_text(service.replace("def embed(text):", fix))
    assert "autopatch" not in serve_one_request(serve_again, tmp_path, 1, **variables)
    assert_has(run("sh", "-c", report_again, cwd=tmp_path, **variables).stdout, second_answer)


@pytest.mark.slow
@per_context
@pytest.mark.skipif(THREADS_INHERIT, reason="on stock, this Python gives a new thread its starter's values")
def test_the_readmes_program():
    (program,), (outputs,) = blocks("README.md", "python"), blocks("README.md", "text")
    off, on = re.findall(r"^(?!\$).+", outputs, re.MULTILINE)
    assert [python(program, AUTOPATCH=0).stdout.strip(), python(program).stdout.strip()] == [off, on]
