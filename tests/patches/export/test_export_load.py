"""`torch.export.load` from several threads."""

import pytest
import torch
from support import Pause, Task
from torch._export.serde.serialize import GraphModuleDeserializer


@pytest.mark.on_stock("_CURRENT_DESERIALIZER")
def test_a_load_that_begins_inside_another_gives_its_own_program(tmp_path):
    models, x = [torch.nn.Linear(4, size) for size in (2, 3)], torch.ones(1, 4)
    paths = [tmp_path / f"{index}.pt2" for index in range(2)]
    for model, path in zip(models, paths, strict=True):
        torch.export.save(torch.export.export(model, (x,)), path)
    pause, stock = Pause(), GraphModuleDeserializer.deserialize_graph
    GraphModuleDeserializer.deserialize_graph = lambda *args: pause(stock)(*args)
    first = Task(torch.export.load, paths[0])
    with pause:
        second = Task(torch.export.load, paths[1]).until_blocked()
    for model, load in zip(models, (first, second), strict=True):
        assert torch.equal(load.result().module()(x), model(x))


@pytest.mark.harmless
def test_a_load_that_fails_does_not_hold_up_the_next(tmp_path):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), path := tmp_path / "relu.pt2")
    stock, GraphModuleDeserializer.deserialize_graph = GraphModuleDeserializer.deserialize_graph, None
    assert Task(torch.export.load, path).exception(30) is not None
    GraphModuleDeserializer.deserialize_graph = stock
    assert Task(torch.export.load, path).result().module()(-torch.ones(1)) == 0
