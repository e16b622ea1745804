"""diffusers, with the loss in the loop. Its last timestep has no signal, and that is drawn late."""

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import compute_snr
from torch.utils.data import DataLoader

torch.manual_seed(1)
blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
unet = UNet2DModel(8, 1, 1, block_out_channels=[8], norm_num_groups=2, layers_per_block=1, **blocks)
scheduler = DDPMScheduler(40, rescale_betas_zero_snr=True)
optimizer = torch.optim.AdamW(unet.parameters(), 1e-3)
for images in DataLoader(torch.rand(256, 1, 8, 8), 4, shuffle=True):
    noise = torch.randn_like(images)
    timesteps = torch.randint(0, 40, (len(images),))
    predicted = unet(scheduler.add_noise(images, noise, timesteps), timesteps).sample
    snr = compute_snr(scheduler, timesteps)
    weights = snr.clamp(max=5) / snr
    loss = ((predicted - noise).square().mean((1, 2, 3)) * weights).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
