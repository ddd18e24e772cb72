"""The command line."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from support import ROOT, environment, run

from autopatch import cli
from autopatch.doctor import examine, machine
from autopatch.doctor.probes import PROBES

DOCTOR = sys.executable, "-m", "autopatch", "doctor"


@pytest.mark.harmless
@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_no_torch(flag):
    child = run(sys.executable, "-X", "importtime", "-m", "autopatch", flag)
    assert "autopatch" in child.stdout
    assert "torch" not in child.stderr


@pytest.mark.slow
def test_a_healthy_installation():
    findings = json.loads(run(*DOCTOR[:-1], "--json", AUTOPATCH_RECOMPILE_LIMIT=2).stdout)
    assert findings["ok"]
    assert findings["hook"]["active"]
    assert findings["problems"] == []
    assert findings["options"] == {"AUTOPATCH_RECOMPILE_LIMIT": "2"}
    assert {"autopatch", "python", "torch", "triton"} <= findings["versions"].keys()
    assert {patch["state"] for patch in findings["patches"]} == {"applied", "not needed", "disabled"}
    assert [probe["on"] for probe in findings["probes"]] == [
        "skip" if probe.name == "cudagraph_callers" else "pass" for probe in PROBES
    ]
    assert {"autotune_race", "compile_once"} <= {p["name"] for p in findings["probes"] if p["off"] == "fail"}


@pytest.mark.slow
@pytest.mark.matrix
def test_each_failure_is_followed_by_what_to_do_in_80_plain_columns():
    mistakes = {
        "AUTOPATCH_DISABLE": "compile-once",
        "AUTOPATCH_CONFIG": "dynamo.verbos=1",
        "CXX": "/nonexistent/g++",
        "PYTORCH_CUDA_ALLOC_CONF": "pinned_num_register_thread:8",
    }
    child = run(*DOCTOR, check=False, **mistakes)
    text = " ".join(child.stdout.split())
    assert child.returncode == 1
    assert "\x1b" not in child.stdout
    assert max(map(len, child.stdout.splitlines())) <= 80
    for advice in ("mean dynamo.verbose?", "mean pinned_num_register_threads?"):
        assert advice in text
    assert text.startswith("The installation has a problem.") and "no C++ compiler at /nonexistent/g++" in text


@pytest.mark.slow
@pytest.mark.harmless
@pytest.mark.parametrize("no_color", [None, 1])
def test_on_a_terminal_without_site(no_color):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-S", *DOCTOR[1:]]
    root = ROOT
    variables = environment(NO_COLOR=no_color, TERM="xterm", PYTHONPATH=root, AUTOPATCH=None)
    child = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=variables)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert child.wait() == 1
    assert (b"\x1b[" in shown) == (not no_color)
    assert b"Drop -S" in b" ".join(shown.split())


@pytest.mark.harmless
def test_another_interpreter_on_the_path_is_named(tmp_path):
    from autopatch.doctor.examine import _other_interpreter

    (tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"')
    (tmp_path / "python").chmod(0o755)
    os.environ["PATH"] = str(tmp_path)
    assert f"another interpreter ({tmp_path / 'python'})" in _other_interpreter()[0]


@pytest.mark.harmless
@pytest.mark.parametrize("variable", ["CXX", "CC", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HOME"])
def test_what_keeps_this_machine_from_compiling_is_named_with_its_remedy(variable, tmp_path):
    assert list(machine.findings()) == []
    (tmp_path / "a-file").touch()
    if variable == "HOME":
        del os.environ["TRITON_CACHE_DIR"]
    os.environ[variable] = path = f"{tmp_path}/a-file/below"
    (warning,) = machine.findings()
    assert path in warning
    assert f"set {variable.replace('HOME', 'TRITON_CACHE_DIR')} to".lower() in warning.lower()


@pytest.mark.harmless
def test_a_user_with_no_home_and_no_passwd_entry():
    del os.environ["TRITON_CACHE_DIR"], os.environ["HOME"]
    os.getuid = lambda: 54321
    assert ["no home folder" in warning for warning in machine.findings()] == [True]


@pytest.mark.harmless
def test_the_findings_about_the_installation_come_before_the_probes_begin(monkeypatch, capsys):
    def interrupt(findings):
        raise KeyboardInterrupt

    monkeypatch.setattr(examine, "with_probes", interrupt)
    monkeypatch.setattr(
        examine, "_inspect", lambda _: {"versions": {}, "patches": [], "errors": ["bad"], "warnings": []}
    )
    assert cli.main(["doctor"]) == 130
    assert "  - bad\n" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.matrix
def test_patches_that_are_left_out_on_purpose_are_no_problem():
    findings = json.loads(run(*DOCTOR, "--json", AUTOPATCH_ONLY="core", AUTOPATCH_DISABLE="settings-env").stdout)
    results = {probe["patch"]: probe["on"] for probe in findings["probes"]}
    assert (results["compile-once"], results["autotune-lock"]) == ("skip", "pass")
