"""A plain script for one device, with a real fault: one photo has a flat white patch.

The total-variation term takes the square root of 0 there. The loss stays finite, and the gradient
does not.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def total_variation(image):
    down = image[..., 1:, :-1] - image[..., :-1, :-1]
    right = image[..., :-1, 1:] - image[..., :-1, :-1]
    return torch.sqrt(down**2 + right**2).mean()


def main():
    torch.manual_seed(0)
    photos = torch.rand(120, 3, 16, 16)
    photos[101, :, :8, :8] = 1.0
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 3, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, batch in enumerate(DataLoader(photos, batch_size=8)):
        restored = model(batch)
        loss = F.mse_loss(restored, batch) + 0.1 * total_variation(restored)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step:2} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
