"""`autopatch doctor`: examines new interpreters. This process itself never imports torch."""

from __future__ import annotations

import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from autopatch.core import options
from autopatch.core.about import __version__
from autopatch.core.errors import AutopatchError
from autopatch.lifecycle import allocator_conf, variables

from .probes import ENV_LIMIT, PROBES

_ROOT = Path(__file__).resolve().parents[2]
_LONGEST_RUN = 180
_IS_ARMED = "import sys; print(getattr(sys.modules.get('_autopatch_hook'), 'armed', False))"


def installation() -> dict[str, Any]:
    """All findings but the slow probes."""
    problems: list[str] = []
    try:
        chosen = variables.parse()
    except AutopatchError as error:
        chosen = options.Options()
        problems.append(f"{error}. Correct or unset it: `import torch` fails until you do.")
    hook = _check_hook(chosen)
    if not hook["active"]:
        problems.append(f"The hook is not active. {hook['advice']}")
    with tempfile.TemporaryDirectory(prefix="autopatch-doctor-") as scratch:
        found = _inspect(Path(scratch))
    problems += (error for error in found["errors"] if not any(error in known for known in problems))
    return {
        "ok": not problems,
        "versions": found["versions"],
        "hook": hook,
        "options": {name: os.environ[name] for name in options.VARIABLES if os.environ.get(name, "").strip()},
        "patches": found["patches"],
        "problems": problems,
        "warnings": found["warnings"] + _other_interpreter(),
    }


def with_probes(findings: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="autopatch-doctor-") as scratch, ThreadPoolExecutor(2) as pool:
        probes = _side_by_side(*pool.map(_run_probes, (Path(scratch, "off"), Path(scratch, "on"))))
    left_out = {patch["name"]: patch["reason"] for patch in findings["patches"] if patch["state"] == "disabled"}
    for probe in probes:
        if probe["on"] == "fail" and probe["patch"] in left_out and findings["hook"]["active"]:
            probe.update(on="skip", detail=f"{probe['patch']} is left out ({left_out[probe['patch']]})")
    problems = list(findings["problems"])
    if findings["hook"]["active"]:  # or each of these would only repeat that it is not
        problems += (_advice(probe, findings["patches"]) for probe in probes if probe["on"] == "fail")
    return findings | {"ok": not problems, "problems": problems, "probes": probes}


def _python() -> list[str]:
    flags = {"-S": sys.flags.no_site, "-s": sys.flags.no_user_site, "-E": sys.flags.ignore_environment}
    return [sys.executable, *(flag for flag, given in flags.items() if given)]


def _is_armed(python: list[str]) -> bool:
    try:
        child = subprocess.run([*python, "-c", _IS_ARMED], capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return child.stdout.strip().endswith("True")


def _check_hook(chosen: options.Options) -> dict[str, Any]:
    advice = ""
    if not chosen.enabled:
        advice = "AUTOPATCH=0 turns autopatch off. Unset it."
    elif not _is_armed(_python()):
        site_folders = {Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())}
        if sys.flags.no_site:
            advice = "Python runs with -S, which skips .pth files. Drop -S, or call autopatch.install() at start-up."
        elif _ROOT in site_folders:
            advice = f"autopatch.pth is missing from {_ROOT}, or failed. Reinstall autopatch."
        else:
            advice = (
                f"{sys.executable} reads no .pth file from {_ROOT}: that is a --target install, a checkout, or "
                f"another interpreter's. Add {_ROOT / 'sitecustomize_hook'} to PYTHONPATH, or install autopatch "
                "with this interpreter's pip."
            )
    return {"active": not advice, "interpreter": sys.executable, "advice": advice}


def _other_interpreter() -> list[str]:
    other = shutil.which("python") or shutil.which("python3")
    if not other or Path(other).parent == Path(sys.executable).parent or _is_armed([other]):
        return []
    return [
        f"`python` on PATH is another interpreter ({other}), without the hook. Run your program with "
        f"{sys.executable}, or install autopatch there too."
    ]


def _run_child(module: str, environ: dict[str, str], on_line: Callable[[Any], None]) -> str:
    """Feed each JSON line of the child's output to `on_line`, and return how it ended, for results that never came."""
    code = f"import sys; sys.path.append(sys.argv[1]); from autopatch.doctor.{module} import main; main()"
    command = [*_python(), "-c", code, str(_ROOT)]
    last = ""
    with subprocess.Popen(
        command, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    ) as child:
        watchdog = threading.Timer(_LONGEST_RUN, child.kill)
        watchdog.daemon = True
        watchdog.start()
        for line in child.stdout or ():
            if line.startswith(('{"probe"', '{"versions"')):
                on_line(json.loads(line))
            elif line.strip():
                last = line.strip()
        timed_out = watchdog.finished.is_set()
        watchdog.cancel()
    ending = f"stopped after {_LONGEST_RUN} s" if timed_out else f"exit status {child.returncode}"
    return f"{last}; {ending}" if last else ending


def _inspect(scratch: Path) -> dict[str, Any]:
    environ = {**os.environ, "AUTOPATCH_REPORT": "0", "TORCH_WARM_POOL": "0"}
    if environ.get("AUTOPATCH_STORE", "").strip().startswith("tcp://"):  # as rank 0 it would take the job's port
        environ["AUTOPATCH_STORE"] = f"file://{scratch / 'unused'}"
    found: dict[str, Any] = {}
    last = _run_child("inspection", environ, found.update)
    broken = {"versions": {"autopatch": __version__}, "patches": [], "errors": [f"Importing torch failed: {last}"]}
    return found or {**broken, "warnings": []}


def _run_probes(scratch: Path) -> dict[str, dict[str, str]]:
    """The probes must not touch the user's pins, stores, reports or caches, nor depend on their limits."""
    scratch.mkdir()
    ours = ("AUTOPATCH", "TORCHDYNAMO_", "TORCH_COMPILE", *allocator_conf.VARIABLES)
    environ = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
        "AUTOPATCH": "1" if scratch.name == "on" else "0",
        **{name: os.environ.get(name, "") for name in ("AUTOPATCH_DISABLE", "AUTOPATCH_ONLY", "AUTOPATCH_UNTESTED")},
        "AUTOPATCH_ACCUMULATED_RECOMPILE_LIMIT": str(ENV_LIMIT),
        "AUTOPATCH_STORE": f"file://{scratch / 'store'}",
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "TRITON_CACHE_AUTOTUNING": "0",
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TORCH_WARM_POOL": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    results = {}

    def collect(line: dict[str, str]) -> None:
        results[line["probe"]] = line

    last = _run_child("probes", environ, collect)
    return {probe.name: results.get(probe.name, {"result": "fail", "detail": last}) for probe in PROBES}


def _side_by_side(off: dict[str, dict[str, str]], on: dict[str, dict[str, str]]) -> list[dict[str, str]]:
    return [
        {
            "name": name,
            "title": title,
            "patch": patch,
            "off": off[name]["result"],
            "on": on[name]["result"],
            "detail": on[name]["detail"],
        }
        for name, title, patch, _ in PROBES
    ]


def _advice(probe: dict[str, str], patches: list[dict[str, str]]) -> str:
    patch = next((patch for patch in patches if patch["name"] == probe["patch"]), {"state": "", "reason": ""})
    if patch["state"] == "declined":
        what_to_do = f"Patch {probe['patch']} declined ({patch['reason']}): upgrade autopatch, or use a tested version."
    else:
        what_to_do = "Fix any problem above. If there is none, report this with the output of doctor --json."
    detail = f" ({probe['detail']})" if probe["detail"] else ""
    return f"Failed: {probe['title']}{detail}. {what_to_do}"
