"""Four trials in one process. The second diverges, and the third never clears its gradients."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(80, 16, 8)
for width, rate, clears in ((16, 0.01, True), (32, 0.6, True), (16, 0.05, False), (8, 0.02, True)):
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 1))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for x in inputs:
        if clears:
            optimizer.zero_grad()
        F.mse_loss(model(x), 3 * x.sum(1, keepdim=True)).backward()
        optimizer.step()
