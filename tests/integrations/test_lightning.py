import csv
import os
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

from layerwatch._base.notices import Notices
from layerwatch.integrations.lightning import LayerwatchCallback
from tests.support.ports import free_port
from tests.support.reference import assert_matches, reference
from tests.support.training import batch, finish, mlp, script, sgd, steps_of

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = batch(shape=(24, 8))


def module_of(package, calls_forward=True):
    class Module(package.LightningModule):
        def __init__(self, width=16):
            super().__init__()
            self.save_hyperparameters()
            self.net = mlp()

        def forward(self, x):
            return self.net(x)

        def training_step(self, x, index):
            loss = (self if calls_forward else self.net)(x).square().mean()
            self.log("loss", loss)
            if index == 0:
                self.log("rare", 1.0)
            return loss

        def validation_step(self, x):
            self.log("val/loss", self(x).square().mean())

        def configure_optimizers(self):
            return sgd(self)

    return Module()


def fit(package, module, callbacks, resume=None, **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = package.Trainer(accelerator="cpu", callbacks=callbacks, **quiet | settings)
    trainer.fit(module, DataLoader(DATA, 4), DataLoader(DATA + 9, 8), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_accumulation_validation_and_a_resume(server, client, tmp_path, package):
    first, second = (LayerwatchCallback(server=server.address, every=1) for _ in range(2))
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
    trainer = fit(package, module_of(package), [first], max_epochs=1, **settings)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    fit(package, module_of(package), [second], tmp_path / "saved.ckpt", max_epochs=2, **settings)

    run = client.run(first.run.id)
    assert (second.run.id, run["state"], run["last_step"]) == (run["id"], "finished", 5)
    assert (run["config"]["width"], run["config"]["trainer"]["max_epochs"]) == (16, 2)
    inputs = client.records(run["id"], kind="input", phase="train")
    assert [record["attempt"] for record in inputs] == [0, 0, 0, 1, 1, 1]
    for record in inputs:
        assert_matches(record, reference(DATA.split(8)[record["step"] % 3]))
    clipped = client.records(run["id"], kind="param_grad", min_step=5)
    assert sum(record["l2"] ** 2 for record in clipped) ** 0.5 == pytest.approx(0.01, rel=1e-3)
    metrics = {}
    for record in client.records(run["id"], kind="metric"):
        metrics.setdefault(record["tensor"], []).append((record["step"], record["numel"]))
    assert metrics == {
        "loss": [(step, 2) for step in range(6)],
        "rare": [(0, 1), (3, 1)],
        "val/loss": [(2, 1), (5, 1)],
    }
    # Each fit begins with a sanity check.
    assert steps_of(client.records(run["id"], phase="eval")) == [0, 2, 3, 5]


def test_training_is_unchanged_and_the_scaler_is_found(server, client, notices):
    def trained(callbacks):
        torch.manual_seed(0)
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        module = module_of(lightning.pytorch, calls_forward=False)
        fit(lightning.pytorch, module, callbacks, max_epochs=1, plugins=precision)
        return module.state_dict()

    callback = LayerwatchCallback(server=server.address, every=1)
    torch.testing.assert_close(trained([callback]), trained([]), rtol=0, atol=0)
    assert {step["loss_scale"] for step in client.steps(callback.run.id)} == {64}
    inputs = client.records(callback.run.id, kind="input", phase="train")
    assert [(r["step"], r["tensor"]) for r in inputs] == [(step, "batch") for step in range(6)]
    assert notices.warnings == notices.alerts == []


def test_an_exception_fails_the_run(server, client):
    module, callback = module_of(lightning.pytorch), LayerwatchCallback(server=server.address)
    module.on_train_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(lightning.pytorch, module, [callback], max_epochs=1)
    assert client.run(callback.run.id)["state"] == "failed"


def metrics_of(client, callback):
    assert callback.run.flush()
    return {(r["tensor"], r["step"]): r for r in client.records(callback.run.id, kind="metric")}


def test_metrics_have_the_steps_and_values_of_lightnings_own_logger(server, client, tmp_path):
    module, callback = module_of(lightning.pytorch), LayerwatchCallback(server=server.address)

    def training_step(x, *index):
        module.log("loss", loss := module(x).square().mean(), on_step=True, on_epoch=True)
        return loss

    module.training_step = training_step
    module.on_train_epoch_end = lambda: module.log("norm", module.net[0].weight.norm())
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    fit(lightning.pytorch, module, [callback], max_epochs=3, logger=logger, log_every_n_steps=1)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        expected = {
            (name, int(row["step"])): float(value)
            for row in csv.DictReader(file)
            for name, value in row.items()
            if value and name not in ("step", "epoch")
        }
    expected |= {("loss", step): expected["loss_step", step] for step in range(18)}
    found = metrics_of(client, callback)
    assert {key: record["mean"] for key, record in found.items()} == pytest.approx(expected)
    assert {record["numel"] for record in found.values()} == {1}


def test_a_test_after_fit_adds_to_the_finished_run(server, client, notices):
    module, callback = module_of(lightning.pytorch), LayerwatchCallback(server=server.address)
    module.test_step = lambda x, *index: module.log("accuracy", 0.5)
    trainer = fit(lightning.pytorch, module, [callback], max_epochs=1)
    assert client.run(callback.run.id)["state"] == "finished"
    assert not module.net._forward_hooks
    trainer.test(module, DataLoader(DATA, 8), verbose=False)
    callback.run.log(auc=0.9)
    assert metrics_of(client, callback).keys() >= {("accuracy", 5), ("auc", 5)}
    assert (client.run(callback.run.id)["state"], notices.warnings) == ("finished", [])


def test_a_resume_of_optimizers_that_step_at_different_rates(server, client, tmp_path):
    class Gan(lightning.pytorch.LightningModule):
        def __init__(self):
            super().__init__()
            self.generator, self.critic, self.automatic_optimization = mlp(), mlp(), False

        def training_step(self, x, index):
            for network, optimizer in list(zip(self.children(), self.optimizers(), strict=True))[
                index % 3 > 0 :
            ]:
                optimizer.zero_grad()
                self.manual_backward(network(x).square().mean())
                optimizer.step()
            self.log("batch", 6.0 * self.current_epoch + index)

        def configure_optimizers(self):
            return [sgd(self.generator), sgd(self.critic)]

    path = None
    for epochs in (1, 2):
        callback = LayerwatchCallback(server=server.address)
        trainer = fit(lightning.pytorch, Gan(), [callback], path, max_epochs=epochs)
        trainer.save_checkpoint(path := tmp_path / "saved.ckpt")
    found = metrics_of(client, callback)
    assert [(step, record["mean"]) for (_, step), record in found.items()] == [
        (step, step) for step in range(12)
    ]


def test_a_tuners_trials_in_mid_training_leave_no_record(server, client):
    class Later(lightning.pytorch.callbacks.LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1 and self.optimal_lr is None:
                self.lr_find(trainer, module)

    module, callback = module_of(lightning.pytorch), LayerwatchCallback(server=server.address)
    finder = Later(num_training_steps=4, update_attr=False)
    fit(
        lightning.pytorch,
        module,
        [callback, finder],
        max_epochs=3,
        default_root_dir=server.data.parent,
    )
    assert finder.optimal_lr is not None
    inputs = client.records(callback.run.id, kind="input", phase="train")
    assert steps_of(inputs) == list(range(len(inputs)))
    assert {record["numel"] for record in inputs} == {32}


def test_whatever_is_among_the_metrics_never_stops_the_trainer(server, client, notices):
    class Meddler(lightning.pytorch.Callback):
        def on_train_batch_end(self, trainer, *rest):
            trainer.callback_metrics.update(rate=0.5 * trainer.global_step, note="text")

    callback = LayerwatchCallback(server=server.address)
    fit(lightning.pytorch, module_of(lightning.pytorch), [Meddler(), callback], max_epochs=1)
    found = metrics_of(client, callback)
    assert [found["rate", step]["mean"] for step in range(6)] == [0.5, 1, 1.5, 2, 2.5, 3]
    assert ["'note'" in warning for warning in notices.warnings] == [True]


def test_an_error_inside_the_callback_never_reaches_the_trainer(server, notices, monkeypatch):
    monkeypatch.setattr("layerwatch._base.notices.process_notices", Notices())
    monkeypatch.setattr("layerwatch.integrations.lightning._is_new", None)
    callback = LayerwatchCallback(server=server.address)
    assert (
        fit(lightning.pytorch, module_of(lightning.pytorch), [callback], max_epochs=1).global_step
        == 6
    )
    assert "TypeError" in notices.errors.pop()


def test_a_misspelt_option_raises_at_once():
    with pytest.raises(TypeError, match="evry"):
        LayerwatchCallback(evry=3)


@pytest.mark.full
def test_ddp(server, client):
    source = """
        import sys, lightning.pytorch as package
        from tests.integrations.test_lightning import LayerwatchCallback, fit, module_of
        callback = LayerwatchCallback(server=sys.argv[1], every=1, id="lightning-ddp")
        fit(package, module_of(package), [callback], max_epochs=1, devices=2, strategy="ddp_fork")
    """
    ports = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    finish(script(source, server.address, env=os.environ | ports | {"OMP_NUM_THREADS": "1"}))
    ends = client.records("lightning-ddp", layer="", phase="train", max_step=0)
    assert [(r["tensor"], r["numel"]) for r in ends if r["kind"] in ("input", "output")] == [
        ("x", 64),
        ("0", 32),
    ]
    assert [stream["state"] for stream in client.run("lightning-ddp")["streams"]] == [
        "finished"
    ] * 2


def test_an_alert_on_one_rank_stops_all_at_the_same_step(server, client):
    source = """
        import sys, lightning.pytorch as package
        from tests.integrations.test_lightning import LayerwatchCallback, fit, module_of
        callback = LayerwatchCallback(server=sys.argv[1], every=5, id="stopped", stop_on="warning")

        class Fault(package.Callback):
            def on_train_batch_start(self, trainer, *rest):
                if trainer.global_rank == 1 and trainer.global_step == 6:
                    callback.run.log(accuracy=float("nan"))
                    callback.run.flush()

        callbacks = [callback, Fault()]
        fit(package, module_of(package), callbacks, max_epochs=9, devices=2, strategy="ddp_fork")
    """
    ports = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    finish(script(source, server.address, env=os.environ | ports | {"OMP_NUM_THREADS": "1"}))
    for rank in (0, 1):
        assert steps_of(client.records("stopped", tensor="loss", rank=rank))[-1] == 9


def test_a_column_labels_the_rows_and_a_bad_step_is_skipped(server, client):
    class Module(lightning.pytorch.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return self.net(batch["x"]).square().mean()

        def configure_optimizers(self):
            return sgd(self)

    items = [
        {"x": x * torch.nan if at == 14 else x, "id": f"item-{at}"} for at, x in enumerate(DATA)
    ]
    callback = LayerwatchCallback(server=server.address, label_column="id", skip_bad_steps=True)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.pytorch.Trainer(
        accelerator="cpu", callbacks=[callback], max_epochs=1, accumulate_grad_batches=2, **quiet
    )
    trainer.fit(module := Module(), DataLoader(items, 4))
    (alert,) = client.alerts(callback.run.id)
    assert (alert["step"], alert["layer"]) == (1, "")
    assert [(row["index"], row["label"]) for row in alert["rows"]] == [(6, "item-14")]
    assert all(each.isfinite().all() for each in module.parameters())
