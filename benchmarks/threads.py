"""Starting a thread, submitting a task and reading a setting."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

from .measure import OURS, serve, show_all, side_by_side


def worker(contender):
    import torch._inductor.config as inductor
    from torch._dynamo import config

    if contender == "OpenTelemetry":
        from opentelemetry.instrumentation.threading import ThreadingInstrumentor

        ThreadingInstrumentor().instrument()
    elif contender == "Sentry":
        import sentry_sdk
        from sentry_sdk.integrations.threading import ThreadingIntegration

        sentry_sdk.init(dsn="", default_integrations=False, integrations=[ThreadingIntegration()])

    def start_and_join():
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()

    @contextmanager
    def with_keys(function):
        flags = [key for key, entry in inductor._config.items() if entry.default is False and not entry.alias]
        with inductor.patch(dict.fromkeys(flags[:100], False)):
            yield function

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # wake-ups across cores would drown the difference
    config.recompile_limit, pool = 84, ThreadPoolExecutor(1)
    cases = {}
    for name, function in (("thread", start_and_join), ("submit", lambda: pool.submit(int).result())):
        cases[f"{name}, nothing to pass on"] = lambda function=function: nullcontext(function)
        cases[f"{name}, 100 keys to pass on"] = lambda function=function: with_keys(function)
    cases["read a setting"] = lambda: nullcontext(lambda: config.recompile_limit)
    cases["read a setting at its default"] = lambda: nullcontext(lambda: config.repro_level)
    cases["read a setting inside a patch"] = lambda: with_keys(lambda: config.recompile_limit)
    serve(cases)


def main():
    results = side_by_side(worker, [OURS, "OpenTelemetry", "Sentry"])
    results = {
        name: {who: by[who] for who in ("stock", OURS)} if name.startswith("read") else by
        for name, by in results.items()
    }
    show_all(
        results, {name: 1.05 if name.startswith("read") else 1.3 if "100 keys" in name else 1.07 for name in results}
    )
