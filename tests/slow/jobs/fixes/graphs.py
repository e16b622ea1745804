"""torch-geometric. One node of graph 37 holds NaN."""

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GCNConv(8, 1)

    def forward(self, graphs):
        return global_mean_pool(self.conv(graphs.x, graphs.edge_index), graphs.batch)[:, 0]


def graph(number):
    x = torch.randn(5 + number % 3, 8)
    if number == 37:
        x[2, 3] = torch.nan
    return Data(x=x, edge_index=torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]]), y=torch.randn(1))


torch.manual_seed(0)
data, model = list(map(graph, range(64))), Net()
optimizer = torch.optim.Adam(model.parameters())
for graphs in DataLoader(data, batch_size=8, shuffle=True):
    loss = torch.nn.functional.mse_loss(model(graphs), graphs.y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
