"""diffusers' models, in the loop of its training examples."""

import diffusers
import torch
from diffusers.optimization import get_cosine_schedule_with_warmup
from torch.nn import functional

import layerwatch
from benchmarks.detection import data
from benchmarks.mistakes.setups import Job, stack

SIZE = {
    "in_channels": 1,
    "out_channels": 1,
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "block_out_channels": (8, 16),
}


def unet():
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DModel(8, **SIZE, **blocks)


def vae():
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    }
    return diffusers.AutoencoderKL(**SIZE, **blocks, latent_channels=2)


def denoising(model, images, scheduler):
    noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
    return functional.mse_loss(
        model(scheduler.add_noise(images, noise, times), times).sample, noise
    )


def reconstruction(model, images, scheduler):
    posterior = model.encode(images).latent_dist
    return (
        functional.mse_loss(model.decode(posterior.sample()).sample, images)
        + 1e-4 * posterior.kl().mean()
    )


def train(
    job: Job,
    model=unet,
    loss=denoising,
    length=None,
    warm_up=40,
    clears=True,
    dtype=torch.float32,
    rate=1e-3,
):
    model, scheduler = model().to(dtype), diffusers.DDPMScheduler()
    images, optimizer = (
        data.digits()[0].to(dtype) * 2 - 1,
        torch.optim.AdamW(model.parameters(), rate),
    )
    schedule = get_cosine_schedule_with_warmup(optimizer, warm_up, length or job.steps)
    with layerwatch.watch(model, optimizer, **job.options) as run:
        for _ in range(job.steps):
            loss(model, images[torch.randint(len(images), (8,))], scheduler).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            if clears:
                optimizer.zero_grad()
    return run


add = stack("diffusers", train, is_held_out=True)
add("a UNet")
add("a variational autoencoder", model=vae, loss=reconstruction)
add("a loss that is negated", "wrong_loss", loss=lambda *given: -denoising(*given))
add("a schedule as long as the epochs", "hasty_schedule", length=50, warm_up=0)
add("weights in bfloat16", "rounded_updates", dtype=torch.bfloat16, rate=1e-5)
add("no `zero_grad`", "piling_gradients", clears=False)
