"""Records a real transformer of about 2,000 series, for the server's benchmarks to replay."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import layerwatch
from benchmarks.load import CYCLE_SAMPLES, Recording
from layerwatch._transport import leftovers
from layerwatch_proto import codec
from layerwatch_proto.columns import from_columns
from layerwatch_proto.parts import Parts

_BLOCKS, _WIDTH, _TOKENS = 37, 64, 64


class _Transformer(nn.Module):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(_TOKENS, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 2, 2 * _WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(blocks)
        )
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _TOKENS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))


def train(steps: int, server: str, every: int = 10, blocks: int = _BLOCKS) -> str:
    """Says the run's id."""
    torch.manual_seed(0)
    model = _Transformer(blocks)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, foreach=True)
    with layerwatch.watch(model, optimizer, server=server, every=every, dense_steps=0) as run:
        for _ in range(steps):
            tokens = torch.randint(_TOKENS, (4, 16))
            targets = (tokens + torch.randint_like(tokens, 8)) % _TOKENS
            loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
    return run.id


def record(every: int = 10, blocks: int = _BLOCKS) -> Recording:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, LAYERWATCH_DIR=folder),
    ):
        with mock.patch("layerwatch._base.notices.logger"):
            train(CYCLE_SAMPLES * every, "offline", every, blocks)
        (left,) = leftovers.find(Path(folder, "spool"))
        frames = [left.spool.find(seq).frame for seq in range(1, left.last_seq + 1)]
    batches = list(map(codec.decode_from_client, frames))
    parts = Parts.concatenate([from_columns(batch.parts) for batch in batches])
    sketches = [sketch for batch in batches for sketch in batch.sketches]
    layers = {layer.name: layer for batch in batches for layer in batch.layers}
    samples = [
        (
            parts.take(np.flatnonzero(parts.rows["step"] // every == sample)),
            [sketch for sketch in sketches if sketch.step // every == sample],
        )
        for sample in range(CYCLE_SAMPLES)
    ]
    return Recording(left.series, list(layers.values()), samples, every)
