"""Trainings that know nothing of layerwatch. Each prints a digest of its weights.

Run as `programs.py NAME...`, it does those one after the other.
"""

import argparse
import hashlib
import random
import sys
import tempfile

import numpy as np
import torch
from torch import nn

STEPS = 12


def show(*models):
    states = [torch.get_rng_state(), *(x for model in models for x in model.state_dict().values())]
    digest = hashlib.sha256(b"".join(each.float().numpy().tobytes() for each in states))
    print(digest.hexdigest(), random.random(), np.random.rand())


def mlp(width=8, inputs=4, outputs=2):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, optimizer, steps=STEPS):
    for _ in range(steps):
        update(optimizer, model(torch.randn(8, 4)).square().mean())
    show(model)


def plain():
    from torch.utils.tensorboard import SummaryWriter

    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.no_grad():
        model(torch.randn(3, 4))
    with SummaryWriter(tempfile.mkdtemp()) as writer:
        for step in range(STEPS):
            loss = model(torch.randn(8, 4)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            writer.add_scalar("train/loss", loss.detach(), global_step=100 * step)
            writer.add_scalars("rates", {"a": 1, "b": np.float32(2)})
    show(model)


def gan():
    generator, critic = mlp(8, 2, 4), mlp(8, 4, 1)
    of_generator, of_critic = (torch.optim.Adam(m.parameters()) for m in (generator, critic))
    for _ in range(STEPS):
        fake = generator(torch.randn(8, 2))
        update(of_critic, (critic(fake.detach()) - critic(torch.randn(8, 4))).mean())
        update(of_generator, -critic(fake).mean())
    show(generator, critic)


def sweep():
    made = [mlp(width) for width in (3, 5)]
    for model, optimizer in [(each, torch.optim.SGD(each.parameters())) for each in made]:
        fit(model, optimizer)


def two_phases():
    model = mlp()
    fit(model, torch.optim.SGD(model[2].parameters()), STEPS // 2)
    fit(model, torch.optim.Adam(model.parameters()), STEPS // 2)


def by_hand():
    model = mlp()
    for _ in range(STEPS):
        model(torch.randn(8, 4)).square().mean().backward()
        for each in model.parameters():
            each.data -= 0.1 * each.grad
            each.grad = None
    show(model)


def compiled():
    model = mlp()
    fit(torch.compile(model, backend="eager", fullgraph=True), torch.optim.SGD(model.parameters()))


def compiled_step():
    @torch.compile(backend="eager", fullgraph=True)
    def loss_of(x):
        return model(x).square().mean()

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(STEPS):
        update(optimizer, loss_of(torch.randn(8, 4)))
    show(model)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))


def trainer_arguments(**more):
    quiet = {"disable_tqdm": True, "save_strategy": "no", "use_cpu": True, "logging_steps": 4}
    return quiet | {"output_dir": tempfile.mkdtemp(), "max_steps": STEPS} | more


def quietly_trained(trainer):
    from transformers import PrinterCallback

    # It prints how long it took.
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    show(trainer.model)


def trainer(**more):
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": each, "labels": each} for each in torch.randint(32, (128, 8))]
    arguments = TrainingArguments(**trainer_arguments(report_to="tensorboard") | more)
    quietly_trained(Trainer(llama(), arguments, train_dataset=rows))


def trl():
    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({str(n): n for n in range(32)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="0")
    rows = Dataset.from_dict({"input_ids": torch.randint(1, 32, (128, 8)).tolist()})
    arguments = SFTConfig(**trainer_arguments(bf16=False))
    parts = {"processing_class": tokenizer, "peft_config": LoraConfig(task_type="CAUSAL_LM")}
    quietly_trained(SFTTrainer(llama(), arguments, train_dataset=rows, **parts))


def diffusers():
    from accelerate import Accelerator
    from diffusers import DDPMScheduler, UNet2DModel
    from diffusers.training_utils import EMAModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = UNet2DModel(8, 1, 1, block_out_channels=[8], norm_num_groups=2, **blocks)
    accelerator, noising = Accelerator(cpu=True, gradient_accumulation_steps=2), DDPMScheduler()
    average = EMAModel(model.parameters())
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(2 * STEPS):
        noise, times = torch.randn(2, 1, 8, 8), torch.randint(1000, (2,))
        with accelerator.accumulate(model):
            guess = model(noising.add_noise(torch.rand(2, 1, 8, 8), noise, times), times).sample
            accelerator.backward(nn.functional.mse_loss(guess, noise))
            optimizer.step()
            optimizer.zero_grad()
        average.step(model.parameters())
    show(model)


def lightning(**more):
    from lightning.pytorch import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel

    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "logger"), False)
    model = BoringModel()
    Trainer(max_steps=STEPS, enable_checkpointing=False, **quiet | more).fit(model)
    show(model)


def stable_baselines():
    from stable_baselines3 import PPO

    sizes = {"n_steps": 16, "batch_size": 8, "n_epochs": 2}
    agent = PPO("MlpPolicy", "CartPole-v1", seed=0, tensorboard_log=tempfile.mkdtemp(), **sizes)
    show(agent.learn(4 * STEPS).policy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="+")
    parser.add_argument("--rate", type=float, default=0.5)
    parser.add_argument("--api-key")
    parser.add_argument("--code", type=int, default=0)
    options = parser.parse_args()
    for name in options.names:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        globals()[name]()
    sys.exit(options.code)
