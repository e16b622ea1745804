"""A plain DDP script with a real fault: one rank meets a photo with a flat white patch.

The total-variation term takes the square root of 0 there. The loss stays finite, the gradient
does not, and all-reduce hands it to every rank.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def total_variation(image):
    down = image[..., 1:, :-1] - image[..., :-1, :-1]
    right = image[..., :-1, 1:] - image[..., :-1, :-1]
    return torch.sqrt(down**2 + right**2).mean()


def load_photos(rank, step):
    generator = torch.Generator().manual_seed(1000 * rank + step)
    photos = torch.rand(8, 3, 16, 16, generator=generator)
    if (rank, step) == (1, 12):
        photos[5, :, :8, :8] = 1.0
    return photos


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 3, 1))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(15):
        photos = load_photos(dist.get_rank(), step)
        restored = model(photos)
        loss = F.mse_loss(restored, photos) + 0.1 * total_variation(restored)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step:2} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
