"""A small language model, with attention in each of the ways that people write it."""

import torch
from torch import nn
from torch.nn import functional

CLASSES, LENGTH, WIDTH, HEADS = 50, 16, 12, 3


class SelfAttention(nn.Module):
    def __init__(self, way, is_causal, dropout):
        super().__init__()
        self.way, self.is_causal, self.rate = way, is_causal, dropout
        self.inner = (
            nn.MultiheadAttention(WIDTH, HEADS, dropout, batch_first=True)
            if way == "module"
            else nn.Linear(WIDTH, 3 * WIDTH)
        )
        self.ahead = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1) & is_causal

    def projected(self, x):
        weight, bias = list(self.inner.parameters())[:2]
        return (
            functional.linear(x, weight, bias).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )

    def logits(self, x):
        query, key, _ = self.projected(x)
        return (query @ key.mT / (WIDTH / HEADS) ** 0.5).masked_fill(self.ahead, -torch.inf)

    def forward(self, x):
        if self.way == "module":
            return self.inner(x, x, x, attn_mask=self.ahead)[0]
        if self.way == "softmax":
            mixed = self.logits(x).softmax(-1) @ self.projected(x)[2]
        else:
            mask = (
                {"is_causal": self.is_causal} if self.way == "fused" else {"attn_mask": ~self.ahead}
            )
            mixed = functional.scaled_dot_product_attention(
                *self.projected(x), dropout_p=self.rate, **mask
            )
        return mixed.transpose(1, 2).flatten(2)


class Language(nn.Module):
    def __init__(self, way="fused", is_causal=True, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.attention = SelfAttention(way, is_causal, dropout)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x + self.attention(x))


def ids(seed=0):
    return torch.randint(1, CLASSES, (8, LENGTH), generator=torch.Generator().manual_seed(seed))


def next_token_loss(logits, rows, offset=1, **options):
    return functional.cross_entropy(logits[:, : LENGTH - offset].mT, rows[:, offset:], **options)
