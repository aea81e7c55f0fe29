import math
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from layerwatch.compat.lightning import DataMonitorBase, ModuleDataMonitor, TrainingDataMonitor
from tests.support.training import batch, mlp, sgd

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(folder, *callbacks, package="lightning.pytorch", logger="TensorBoardLogger", **options):
    pl = import_module(package)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x, extra=None):
            return {"a.b": (self.net(x), torch.full((2,), math.nan))}

        def training_step(self, batch, index):
            return self(batch["x"], extra=batch["y"][0])["a.b"][0].sum()

        def validation_step(self, batch, index):
            self(batch["x"][:2])

        def configure_optimizers(self):
            return sgd(self)

    item = {"x": batch(), "y": [torch.ones(6).bool(), np.arange(3), np.array(["text"])]}
    loader = DataLoader([item] * 2, batch_size=None, collate_fn=lambda each: each)
    trainer = pl.Trainer(
        logger=logger and getattr(pl.loggers, logger)(save_dir=folder),
        callbacks=list(callbacks),
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 3, "log_every_n_steps": 3} | options,
    )
    trainer.fit(model := Model(), loader, loader)
    assert not any(module._forward_hooks for module in model.modules())
    return trainer


class Listing(ModuleDataMonitor):
    def log_histogram(self, tensor, name):
        vars(self).setdefault("names", []).append(name)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_short_epochs_log_and_validation_does_not(tmp_path, package):
    trainer = fit(
        tmp_path, ModuleDataMonitor(["", "net.0"]), TrainingDataMonitor(), package=package
    )
    events = EventAccumulator(trainer.logger.log_dir, {"histograms": 0}).Reload()
    steps = {tag: [e.step for e in events.Histograms(tag)] for tag in events.Tags()["histograms"]}
    tags = ["input/[6, 8]", "input/extra/[6]", "output/a.b/0/[6, 4]"]
    tags += ["input/net.0/[6, 8]", "output/net.0/[6, 16]"]
    tags += [f"training_step/{rest}" for rest in ("x/[6, 8]", "y/0/[6]", "y/1/[3]")]
    assert steps == {tag: [2, 5] for tag in tags}
    assert events.Histograms("input/[6, 8]")[0].histogram_value.max == batch().max()


def test_all_modules_an_own_interval_and_an_overridden_method(tmp_path):
    fit(tmp_path, monitor := Listing(True, 6), logger=False)
    assert len(monitor.names) == len(set(monitor.names)) == 4 + 2 * 4
    assert "output/net/[6, 4]" in monitor.names


def test_a_subclass_of_the_base_logs_what_it_chooses(tmp_path):
    class Weights(DataMonitorBase):
        def on_train_batch_end(self, trainer, model, *_):
            self.log_histograms({"first": model.net[0].weight}, group="weights")

    trainer = fit(tmp_path, Weights())
    events = EventAccumulator(trainer.logger.log_dir, {"histograms": 0}).Reload()
    assert events.Tags()["histograms"] == ["weights/first/[16, 8]"]
    assert len(events.Histograms("weights/first/[16, 8]")) == 2


def test_an_unknown_name_warns_and_is_skipped(tmp_path):
    with pytest.warns(UserWarning, match=r"'nte\.1' is not a submodule.*'net\.1'"):
        fit(tmp_path, monitor := Listing(["nte.1", "net.2"], 6), logger=False)
    assert monitor.names == ["input/net.2/[6, 16]", "output/net.2/[6, 4]"]


def test_it_warns_without_a_logger_and_streams_to_a_server(tmp_path, server, client):
    with pytest.warns(UserWarning, match="without a TensorBoard or W&B logger"):
        fit(tmp_path, monitor := ModuleDataMonitor(server=server.address), logger=False)
    assert len(client.records(monitor.run.id, kind="input", tensor="x", phase="train")) == 6
    assert client.run(monitor.run.id)["state"] == "finished"


def test_histograms_reach_wandb(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    fit(tmp_path, ModuleDataMonitor(), logger="WandbLogger").logger.experiment.finish()
    (file,) = Path(tmp_path).glob("wandb/offline-run*/*.wandb")
    assert all(text in file.read_bytes() for text in (b"input/[6, 8]", b"histogram"))
