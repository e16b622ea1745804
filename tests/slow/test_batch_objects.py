"""The batches of real libraries are inputs, with rows."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from agent.conftest import alone  # noqa: F401


def encoding(values):
    transformers = pytest.importorskip("transformers")
    rows = [{"x": each} for each in values]
    collate = lambda x: transformers.BatchEncoding(default_collate(x))  # noqa: E731
    return DataLoader(rows, 8, collate_fn=collate), lambda batch: batch["x"]


def tensor_dict(values):
    table = pytest.importorskip("tensordict").TensorDict({"in": {"x": values}}, [len(values)])
    return DataLoader(table, 8, collate_fn=lambda x: x), lambda batch: batch["in", "x"]


def tensor_class(values):
    @pytest.importorskip("tensordict").tensorclass
    class Row:
        x: torch.Tensor

    rows = [Row(each, batch_size=[]) for each in values]
    return DataLoader(rows, 8, collate_fn=lambda x: torch.stack(x)), lambda batch: batch.x


def graphs(values):
    geometric = pytest.importorskip("torch_geometric")
    rows = [geometric.data.Data(x=each[: 3 + n % 3]) for n, each in enumerate(values)]
    return geometric.loader.DataLoader(rows, 8), lambda batch: batch.x[: batch.num_nodes]


def typed_graphs(values):
    geometric = pytest.importorskip("torch_geometric")
    rows = [geometric.data.HeteroData(user={"x": each}) for each in values]
    return geometric.loader.DataLoader(rows, 8), lambda batch: batch["user"].x[: batch.num_nodes]


@pytest.mark.parametrize("batches", [encoding, tensor_dict, tensor_class, graphs, typed_graphs])
def test_a_nan_in_one_is_an_input_with_its_row(alone, batches):  # noqa: F811
    values = torch.rand(32, 5, 4)
    values[21, 1] = torch.nan
    loader, read = batches(values)
    net = nn.Linear(4, 1)
    net.forward = lambda batch: nn.functional.linear(read(batch), net.weight, net.bias)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-30)
    for batch in loader:
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
    cause = alone.only_finding().cause
    assert (cause.phase, cause.rows) == ("input", [21])
