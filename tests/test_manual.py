"""Runs the code and commands of the README and the manual as they stand."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import ROOT, THREADS_INHERIT, environment, free_port, python, run, wait_until
from torch_support import per_context, tuned

import autopatch

COMMANDS = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)\n```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def assert_has(text, expected):
    for line in expected.splitlines():
        assert re.search(".*".join(map(re.escape, line.split("..."))), text), f"{line}\n{text}"


def get(port, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", timeout=120) as response:
        return response.read().decode()


@contextmanager
def server(command, folder, is_up, **variables):
    """Gives a list, which has the server's log once the block has ended."""
    log = []
    options = {"cwd": folder, "env": environment(**COMMANDS, **variables), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(f"exec env {command}", shell=True, **options) as process:
        try:
            assert any(log.append(line) or is_up in line for line in process.stderr), log
            yield log
        finally:
            process.send_signal(signal.SIGTERM)
            log += process.stderr


def quickly(program):
    """Inductor would take most of the tests' time, and dynamo decides when to compile."""
    return f"import functools, torch; torch.compile = functools.partial(torch.compile, backend='eager')\n{program}"


@pytest.mark.slow
@per_context
@pytest.mark.skipif(THREADS_INHERIT, reason="on stock, this Python gives a new thread its starter's values")
def test_the_readmes_program():
    (program,), (outputs,) = blocks("README.md", "python"), blocks("README.md", "text")
    off, on = re.findall(r"^(?!\$).+", outputs, re.MULTILINE)
    assert python(program, AUTOPATCH=0).stdout.strip() == off
    assert python(program).stdout.strip() == on


PREAMBLE, *RULES = blocks("docs/settings.md", "python")


def marks_of(rule):
    return pytest.mark.harmless if "setattr" in rule or "asyncio" in rule else ()  # stock follows those rules too


@per_context
@pytest.mark.parametrize("rule", [pytest.param(rule, marks=marks_of(rule)) for rule in RULES], ids=range(len(RULES)))
def test_a_rule_about_settings_prints_what_its_comments_say(rule, tmp_path):
    if "__main__" in rule:
        (script := tmp_path / "rule.py").write_text(f"{PREAMBLE}\n{rule}")
        printed = run(sys.executable, script).stdout
    else:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(f"{PREAMBLE}\n{rule}", {"__name__": "rule"})
        printed = output.getvalue()
    assert printed.splitlines() == re.findall(r"print\(.*  # (.*)", rule)


APP, TASKS, UNIT_TEST, METRICS = blocks("docs/production.md", "python")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.matrix)])
@pytest.mark.parametrize(("rows", "status"), [((1, 4, 4, 1), 0), ((1, 7, 4), 3)], ids=["warm traffic", "a new shape"])
def test_the_gate_of_a_preloaded_gunicorn_server(rows, status, backend, tmp_path):
    (serve, gate, _), (warning,) = blocks("docs/production.md", "sh"), blocks("docs/production.md", "text")
    (tmp_path / "app.py").write_text(APP if backend == "inductor" else quickly(APP))
    with server(f"{serve} --bind 127.0.0.1:{(port := free_port())}", tmp_path, "Booting worker", HOME=tmp_path) as log:
        for count in rows:
            assert len(json.loads(get(port, f"/predict/{count}"))) == count
    verdict = run("sh", "-c", gate, cwd=tmp_path, check=False, **COMMANDS)
    assert verdict.returncode == status, verdict
    if status:
        assert_has("".join(log), warning)
        assert "actual 7" in verdict.stdout
    else:
        assert "autopatch" not in "".join(log)


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.skipif(not find_spec("celery"), reason="needs celery")
@pytest.mark.on_stock("awaited state never came")
def test_celerys_forked_workers_inherit_the_code_and_the_mark(tmp_path):
    def stalls():
        return [event for path in tmp_path.glob("run/*.json") for event in after_the_mark(path)]

    def after_the_mark(path):
        return [event["cause"] for event in json.loads(path.read_text())["events"] if event["after_ready"]]

    (tmp_path / "app.py").write_text(quickly(APP)), (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "data_in").mkdir(), (tmp_path / "data_out").symlink_to("data_in")
    variables = {"BROKER_URL": "filesystem://", "AUTOPATCH_REPORT": "run/report.json"}
    with server("celery -A tasks worker -c 1 -l info --without-mingle", tmp_path, "ready.", **variables):
        send = "import celery; [celery.Celery(broker='filesystem://').send_task('predict', [n]) for n in (4, 7)]"
        python(send, cwd=tmp_path)
        wait_until(stalls)
    assert ["actual 7" in cause for cause in stalls()] == [True]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_the_budget_holds_for_other_lengths_but_not_for_one_token(tmp_path):
    one_token = UNIT_TEST[UNIT_TEST.index("@pytest.mark") :].replace("(20)", "(1)").replace("every_length", "one_token")
    (tmp_path / "test_encoder.py").write_text(quickly(f"{UNIT_TEST}\n{one_token}"))
    printed = run(sys.executable, "-m", "pytest", "-q", cwd=tmp_path, check=False).stdout
    assert "1 failed, 1 passed" in printed, printed
    assert_has(printed, "compile of BertModel: forward\ncalled at ...test_encoder.py:... with (int64[1, 1])\nactual 1")


@pytest.mark.slow
def test_prometheus_scrapes_the_sum_of_two_worker_processes(tmp_path):
    def tuning_seconds():
        series = re.findall(r'total\{after_ready="True",kind="tuning"\} (.*)', get(port, "/metrics"))
        return float(series[0])

    work = """
import json, os, autopatch, torch_support
autopatch.mark_ready(), torch_support.tuned().run(None, 1)
open(f"{os.getpid()}.seconds", "w").write(str(sum(event["seconds"] for event in autopatch.report()["events"])))
"""
    (tmp_path / "metrics.py").write_text(METRICS + work)
    command = f"{blocks('docs/production.md', 'sh')[2]} --host 127.0.0.1 --port {(port := free_port())}"
    with server(command, tmp_path, "startup complete", TMPDIR=tmp_path) as log:
        wait_until(lambda: sum(bool(path.read_text()) for path in tmp_path.glob("*.seconds")) == 2)
        assert tuning_seconds() == pytest.approx(sum(float(path.read_text()) for path in tmp_path.glob("*.seconds")))
        assert tuning_seconds() > 0
    assert "died" not in "".join(log)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("accelerate"), reason="needs transformers and accelerate")
def test_the_trainer_under_torchrun(tmp_path):
    (program,), (commands,) = blocks("docs/training.md", "python"), blocks("docs/training.md", "sh")
    (tmp_path / "train.py").write_text(program.replace("torch_compile=True", "torch_compile_backend='eager'"))
    commands = commands.replace("torchrun", f"torchrun --master-addr 127.0.0.1 --master-port {free_port()}")
    printed = run("sh", "-ec", commands, cwd=tmp_path, **COMMANDS).stdout
    assert_has(printed, "GPT2LMHeadModel: forward\nNo function hit a limit")
    assert {json.loads(path.read_text())["rank"] for path in tmp_path.glob("run/*.json")} == {0, 1}


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.on_stock("awaited state never came")
@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_from_a_slow_request_to_a_fixed_server(tmp_path):
    def log_of_one_request(program, compiles):
        (tmp_path / "service.py").write_text(quickly(program))
        with server(f"{serve} --host 127.0.0.1 --port {(port := free_port())}", tmp_path, "Uvicorn running") as log:
            started = len(log)
            assert len(json.loads(get(port, "/embed?text=hello"))) == 384
            wait_until(lambda: path.exists() and len(json.loads(path.read_text())["events"]) == compiles)
        return "".join(log[started:])

    (service, fix), (serve, report) = blocks("docs/stalls.md", "python"), blocks("docs/stalls.md", "sh")
    (logged, answer), path = blocks("docs/stalls.md", "text"), tmp_path / "first/report.json"
    assert_has(log_of_one_request(service, 2), logged)
    assert_has(run("sh", "-c", report, cwd=tmp_path, **COMMANDS).stdout, answer)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert "autopatch" not in log_of_one_request(service.replace("def embed(text):", fix), 1)


@pytest.mark.on_stock("min")
def test_the_timeline_has_a_bar_for_each_event(tmp_path):
    with autopatch.watch() as events:
        tuned().run(None, 1), tuned().run(None, 1)
    (tmp_path / "r.json").write_text(json.dumps(autopatch.report() | {"events": events}))
    picture = ElementTree.fromstring(run(sys.executable, ROOT / "docs/make_timeline.py", tmp_path / "r.json").stdout)
    assert sum("rx" in shape.attrib for shape in picture) == 2


@pytest.mark.harmless
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = Path(page.parent, name or page.name).read_text(encoding="utf-8")
        headings = [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in re.findall(r"#+ (.*)", text)]
        assert not anchor or anchor in headings, f"{name}#{anchor}"
