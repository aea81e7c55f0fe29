"""Modules as tutorials write them, under Lightning's `Trainer`. None logs its loss."""

from functools import partial

import lightning
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from benchmarks.detection import data
from benchmarks.mistakes import corpus
from benchmarks.mistakes.setups import Job, stack
from layerwatch.integrations.lightning import LayerwatchCallback


class Task(lightning.LightningModule):
    def __init__(self, network, loss, schedule, interval, rate, each_epoch) -> None:
        super().__init__()
        self.network, self.loss, self.each_epoch = network, loss, each_epoch
        self.schedule, self.interval, self.rate = schedule, interval, rate

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, index):
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(self(batch[0]), batch[1]))

    def on_train_epoch_start(self) -> None:
        if self.each_epoch and self.current_epoch:
            self.each_epoch(self)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.rate)
        if self.schedule is None:
            return optimizer
        return [optimizer], [{"scheduler": self.schedule(optimizer), "interval": self.interval}]


class Recurrent(nn.Module):
    def __init__(self, is_autoencoder=False) -> None:
        super().__init__()
        self.embedding, self.head = (
            nn.Embedding(corpus.VOCABULARY, 32),
            nn.Linear(64, corpus.VOCABULARY),
        )
        self.encoder = nn.GRU(32, 64, batch_first=True) if is_autoencoder else None
        self.decoder = nn.GRU(32, 64, batch_first=True)

    def forward(self, ids):
        x, state = self.embedding(ids), None
        if self.encoder is not None:
            x, state = functional.pad(x, (0, 0, 1, -1)), self.encoder(x)[1]
        return self.head(self.decoder(x, state)[0]).transpose(1, 2)


class Transformer(nn.Module):
    def __init__(self, is_masked=True) -> None:
        super().__init__()
        self.tokens, self.places = (
            nn.Embedding(corpus.VOCABULARY, 48),
            nn.Embedding(corpus.LENGTH, 48),
        )
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(48, 4, 96, 0.0), 2, enable_nested_tensor=False
        )
        self.head = nn.Linear(48, corpus.VOCABULARY)
        self.mask = (
            nn.Transformer.generate_square_subsequent_mask(corpus.LENGTH) if is_masked else None
        )

    def forward(self, ids):
        x = (self.tokens(ids) + self.places.weight).transpose(0, 1)
        return self.head(self.encoder(x, self.mask)).permute(1, 2, 0)


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.2)


def mlp(*last, inputs=64, outputs=10):
    layers = nn.Linear(inputs, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, outputs)
    return nn.Sequential(nn.Flatten(), *layers, *last)


def digits():
    return list(zip(*data.digits(), strict=True))


def diabetes():
    table = (torch.tensor(each, dtype=torch.float32) for each in load_diabetes(return_X_y=True))
    return list(zip(*((each - each.mean(0)) / each.std(0) for each in table), strict=True))


def text(offset=1, prepare=lambda rows: rows):
    return [(row[:-1], row[offset:][: corpus.LENGTH]) for row in prepare(corpus.windows())]


def train(
    job: Job,
    network=mlp,
    dataset=digits,
    loss=functional.cross_entropy,
    schedule=None,
    interval="epoch",
    rate=1e-3,
    each_epoch=None,
    loader=None,
    **changes,
):
    task, rows = Task(network(), loss, schedule, interval, rate, each_epoch), dataset()
    callback = LayerwatchCallback(**job.options)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(
        max_steps=job.steps, callbacks=[callback], accelerator="cpu", **quiet | changes
    )
    batches = (loader or partial(DataLoader, batch_size=32, shuffle=True))(rows[64:])
    trainer.fit(task, batches, DataLoader(rows[:64], 32))
    return callback.run


def reset(task):
    for layer in task.modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()


def pixels():
    return [(image, image.flatten()) for image, _ in digits()]


softmax, regressor = partial(mlp, nn.Softmax(1)), partial(mlp, inputs=10, outputs=1)
add = stack("Lightning, digits and tables", train)
add("classes, in one order", loader=partial(DataLoader, batch_size=32))
add("log-probabilities", network=partial(mlp, nn.LogSoftmax(1)), loss=functional.nll_loss)
add(
    "probabilities and their logarithm",
    network=softmax,
    loss=lambda p, y: functional.nll_loss(p.log(), y),
    rate=1e-2,
)
add(
    "an autoencoder",
    network=partial(mlp, nn.Sigmoid(), outputs=64),
    dataset=pixels,
    loss=functional.binary_cross_entropy,
)
add(
    "regression",
    network=regressor,
    dataset=diabetes,
    loss=lambda p, y: functional.mse_loss(p[:, 0], y),
)
add("step drops", schedule=lambda o: lr_scheduler.MultiStepLR(o, [2, 4, 6]))
add("one cycle", schedule=lambda o: lr_scheduler.OneCycleLR(o, 1e-2, 401), interval="step")
add(
    "warm restarts",
    schedule=lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 50),
    interval="step",
)
add("bfloat16 at a rate that it can hold", precision="bf16-true")
add("Monte Carlo dropout", network=lambda: nn.Sequential(FunctionalDropout(), mlp()))
add("a softmax before the loss", "wrong_loss", network=softmax)
add(
    "a softmax over the batch",
    "wrong_loss",
    network=partial(mlp, nn.LogSoftmax(0)),
    loss=functional.nll_loss,
)
add(
    "a warm-up that is stepped each epoch",
    "stuck_parameters",
    schedule=lambda o: lr_scheduler.LambdaLR(o, lambda n: min(n / 100, 1)),
    limit_val_batches=0,
    loader=lambda rows: DataLoader(rows * 8, 32, shuffle=True),
)
add(
    "a sigmoid before the loss",
    "wrong_loss",
    network=partial(mlp, nn.Sigmoid(), outputs=64),
    dataset=pixels,
    loss=functional.binary_cross_entropy_with_logits,
)
add(
    "an error that broadcasts",
    "wrong_loss",
    network=regressor,
    dataset=diabetes,
    loss=lambda p, y: ((p - y) ** 2).mean(),
)
add(
    "a likelihood that is negated again",
    "wrong_loss",
    loss=lambda p, y: -functional.cross_entropy(p, y),
)
add(
    "a decay at each step",
    "hasty_schedule",
    schedule=lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    interval="step",
)
add("true bfloat16 at a low rate", "rounded_updates", precision="bf16-true", rate=1e-4)
add(
    "a stream with two workers",
    "duplicate_batches",
    loader=lambda rows: DataLoader(corpus.Stream(rows), 32, num_workers=2),
)
add("weights that are reset each epoch", "weight_jump", each_epoch=reset, rate=1e-2)
add("eval mode after the first epoch", "eval_mode", each_epoch=lambda task: task.eval())

add = stack("Lightning, text", partial(train, dataset=text))
add("a recurrent model", network=Recurrent)
add("a transformer", network=Transformer)
add("an autoencoder of tokens", network=partial(Recurrent, True), dataset=partial(text, 0))
add(
    "a recurrent model without a shift", "label_offset", network=Recurrent, dataset=partial(text, 0)
)
add("a transformer without a mask", "no_causal_mask", network=partial(Transformer, False))
add(
    "no `ignore_index`",
    "padding_in_loss",
    network=Recurrent,
    dataset=partial(text, 1, corpus.padded),
)
