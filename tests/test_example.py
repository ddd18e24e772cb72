"""Runs docs/example.md as it stands."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from importlib.util import find_spec

import pytest
from support import ROOT, environment, free_port, run, wait_until

PAGE = (ROOT / "docs/example.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)\n```", PAGE, re.DOTALL)


def serve_until_sigterm(command, folder, counts, **variables):
    def reported():
        reports = [json.loads(path.read_text()) for path in (folder / name).glob("*.json")]
        functions = [function for report in reports for function in report["functions"]]
        return [(function["compiles"], function["limit_hits"]) for function in functions] == [counts] * 2

    port, name = free_port(), re.search(r"REPORT=(\w+)", command)[1]
    line = f"exec env {command} --host 127.0.0.1 --port {port}"
    with subprocess.Popen(line, shell=True, cwd=folder, env=environment(**variables), stderr=-1, text=True) as server:
        try:
            log = []
            for log_line in server.stderr:
                log.append(log_line)
                if "".join(log).count("startup complete") == 2:
                    break
                assert "died" not in log_line, "".join(log)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{port}/embed?text=hello") as response:
                assert len(json.load(response)) == 384
            wait_until(reported)
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_from_the_first_limit_hit_to_a_clean_run(tmp_path):
    (tmp_path / "service.py").write_text(*blocks("python"))
    variables = {"BACKEND": "eager", "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    commands = blocks("sh")
    runs = zip(commands[::2], commands[1::2], blocks("text"), [(8, 1), (10, 0)], strict=True)
    for serve, report, expected, counts in runs:
        serve_until_sigterm(serve, tmp_path, counts, **variables)
        answer = run("sh", "-c", report, cwd=tmp_path, **variables).stdout
        print(answer, file=sys.stderr)
        assert set(expected.splitlines()) <= set(answer.splitlines()), answer
