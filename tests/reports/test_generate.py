"""A real model's `generate`, from its naive form to no stalls, by following the report to the letter."""

import json
import re
import sys
from importlib.util import find_spec

import pytest
from support import call, run

import autopatch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")]


def serve(warm_up, dynamic):
    import torch
    from transformers import AutoModelForCausalLM

    def generate(tokens):
        ids = torch.arange(100, 100 + tokens)[None]
        options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    model.forward = torch.compile(model.forward, backend="eager", dynamic=dynamic)
    for tokens in warm_up:
        generate(tokens)
    autopatch.mark_ready()
    print([generate(tokens) for tokens in (3, 1, 2, 9, 20, 5, 1)])


@pytest.mark.parametrize(
    ("warm_up", "dynamic"),
    [([5], None), *(pytest.param(*one, marks=pytest.mark.matrix) for one in (([5], False), ([], None), ([1], True)))],
)
def test_two_rounds_end_the_stalls(warm_up, dynamic, tmp_path):
    variables, warm_up, answers, statuses = {}, list(warm_up), set(), []
    while len(statuses) < 3 and 0 not in statuses:
        folder = tmp_path / str(len(statuses))
        child = call(serve, {"warm_up": warm_up, "dynamic": dynamic}, AUTOPATCH_REPORT=folder / "r.json", **variables)
        answers.add(child.stdout)
        command = sys.executable, "-m", "autopatch", "report", "--json", "--fail-on", "stall,limit,uncompiled", folder
        gate = run(*command, check=False)
        assert gate.stdout, gate.stderr
        statuses.append(gate.returncode)
        job = json.loads(gate.stdout)
        print(job["stalls"], job["advice"], job["variables"], file=sys.stderr)
        variables |= job["variables"]
        warm_up += map(int, re.findall(r"input_ids=int64\[1, (\d+)\]", str(job["advice"])))
    assert (statuses[0], statuses[-1]) == (3, 0)
    assert len(answers) == 1
