import sys
from importlib import import_module

GROUPS = {
    "cpu": ["start_up", "warm_restart", "threads", "assignments", "compiles", "tuning", "jobs", "overheads"],
    "gpu": [
        "launches",
        "warm_model",
        "graph_serving",
        "worker_loops",
        "cold_start",
        "winners",
        "fla_first_call",
        "replay",
    ],
}

for word in sys.argv[1:] or ["cpu"]:
    for name in GROUPS.get(word, [word]):
        module, _, part = name.partition(":")
        getattr(import_module(f"benchmarks.{module}"), part or "main")()
