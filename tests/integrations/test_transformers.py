import pytest
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState, GradientState
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from layerwatch.integrations.transformers import LayerwatchCallback
from tests.support.reference import seeded
from tests.support.training import batch, mlp, sgd, steps_of

pytestmark = pytest.mark.filterwarnings("ignore")

EXAMPLES = [
    {"input_ids": ids, "labels": ids} for ids in torch.randint(50, (40, 6), generator=seeded())
]


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def trainer_of(folder, callbacks):
    torch.manual_seed(0)
    config = GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
    arguments = TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=4,
        report_to="none",
        run_name="tiny",
        hub_token="a secret",
        use_cpu=True,
    )
    data = {"train_dataset": EXAMPLES[4:], "eval_dataset": EXAMPLES[:4]}
    return Trainer(GPT2LMHeadModel(config), arguments, callbacks=callbacks, **data)


def test_accumulation_validation_and_a_resume(server, client, tmp_path, notices):
    first, second = (LayerwatchCallback(server=server.address, every=1) for _ in range(2))
    bare = trainer_of(tmp_path / "bare", [])
    bare.train()
    watched = trainer_of(tmp_path / "watched", [first])
    watched.train()
    torch.testing.assert_close(watched.model.state_dict(), bare.model.state_dict(), rtol=0, atol=0)
    watched.evaluate()
    trainer_of(tmp_path / "watched", [second]).train(str(tmp_path / "watched" / "checkpoint-4"))

    run = client.run(first.run.id)
    assert (second.run.id, run["name"], run["state"]) == (run["id"], "tiny", "finished")
    assert run["config"]["model"]["n_embd"] == 16
    assert run["config"]["training"]["gradient_accumulation_steps"] == 2
    assert "a secret" not in str(run)
    outputs = client.records(run["id"], layer="transformer.h.0", kind="output", phase="train")
    assert [(r["step"], r["attempt"], r["numel"]) for r in outputs] == [
        (step, int(step >= 4), 2 * 2 * 6 * 16) for step in range(6)
    ]
    logged = [entry["loss"] for entry in watched.state.log_history if "loss" in entry]
    assert [
        r["mean"] for r in client.records(run["id"], kind="metric", tensor="loss", attempt=0)
    ] == logged
    assert steps_of(client.records(run["id"], phase="eval")) == [2, 5]
    assert steps_of(client.records(run["id"], tensor="eval_loss")) == [2, 5]
    assert notices.warnings == notices.alerts == []


@pytest.mark.parametrize(("options", "steps"), [({"stop_on": "critical"}, 4), ({}, 6)])
def test_an_alert_stops_the_trainer_only_if_asked(server, tmp_path, options, steps):
    callback = LayerwatchCallback(server=server.address, every=2, **options)

    class Fault(TrainerCallback):
        def on_step_begin(self, args, state, control, **context):
            if state.global_step == 2:
                callback.run.log(aux_loss=float("nan"))
                assert callback.run.flush()

    assert trainer_of(tmp_path, [callback, Fault()]).train().global_step == steps


def test_an_accelerated_optimizer_brings_its_scaler(watch, client, notices):
    Accelerator(cpu=True)
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = AcceleratedOptimizer(sgd(model), scaler=scaler)
    with watch(model, optimizer, every=1) as run:
        for factor in (1e38, 1):
            scaler.scale(factor * model(batch()).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [(s["loss_scale"], s["skipped"]) for s in client.steps(run.id)] == [
        (8, True),
        (4, False),
    ]
    assert notices.warnings == notices.alerts == []


def test_a_training_that_starts_again_fails_its_first_run(server, client, tmp_path):
    callback, ids = LayerwatchCallback(server=server.address), []
    trainer = trainer_of(tmp_path, [callback])
    trainer.args.auto_find_batch_size = True
    compute_loss = trainer.compute_loss

    def tight(model, inputs, **options):
        ids.append(callback.run.id)
        if len(ids) == 5:
            raise RuntimeError("CUDA out of memory.")
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = tight
    trainer.train()
    first, last = client.run(ids[0]), client.run(ids[-1])
    assert (first["state"], last["state"], last["last_step"]) == ("failed", "finished", 5)
    sizes = [run["config"]["training"]["per_device_train_batch_size"] for run in (first, last)]
    assert sizes == [2, 1]


def test_an_evaluation_after_training_adds_to_the_finished_run(server, client, tmp_path):
    trainer = trainer_of(tmp_path, [callback := LayerwatchCallback(server=server.address)])
    trainer.train()
    trainer.evaluate(metric_key_prefix="test")
    assert callback.run.flush()
    assert steps_of(client.records(callback.run.id, tensor="test_loss")) == [5]
    assert client.run(callback.run.id)["state"] == "finished"


def test_an_evaluation_of_another_checkpoint_leaves_the_last_steps_value(server, client, tmp_path):
    trainer = trainer_of(tmp_path, [callback := LayerwatchCallback(server=server.address)])
    trainer.train()
    trainer.model.lm_head.weight.data.mul_(3)
    trainer.evaluate()
    *_, last, final = [e["eval_loss"] for e in trainer.state.log_history if "eval_loss" in e]
    assert callback.run.flush()
    records = client.records(callback.run.id, kind="metric", min_step=5)
    stored = {r["tensor"]: r["mean"] for r in records}
    assert stored["eval_loss"] == last != final == stored["final/eval_loss"]


def test_each_trial_of_a_job_resumes_its_own_run(server, client, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERWATCH_RUN_ID", "trainer-sweep")

    def train(folder, checkpoint=None):
        callback = LayerwatchCallback(server=server.address)
        trainer_of(tmp_path / folder, [callback]).train(checkpoint)
        return callback.run.id

    first, second = train("a"), train("b")
    assert train("a", str(tmp_path / "a" / "checkpoint-4")) == first != second
    assert train("moved", str(tmp_path / "b" / "checkpoint-4")) == second
    assert [client.run(each)["attempt"] for each in (first, second)] == [1, 1]


@pytest.mark.parametrize("keeps_columns", [True, False])
def test_a_column_labels_the_rows_and_a_bad_step_is_skipped(
    server, client, tmp_path, notices, keeps_columns
):
    callback = LayerwatchCallback(server=server.address, label_column="id", skip_bad_steps=True)
    trainer = trainer_of(tmp_path, [callback])
    trainer.args.remove_unused_columns, seen = not keeps_columns, []
    trainer.train_dataset = [each | {"id": 100 + at} for at, each in enumerate(EXAMPLES[4:])]
    trainer.model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs.get("id")), with_kwargs=True
    )
    # The second row of the second micro-batch of step 1.
    factors = torch.tensor([1, torch.nan]).view(2, 1, 1)
    trainer.model.transformer.h[0].mlp.register_forward_hook(
        lambda _, inputs, output: output * (factors if len(seen) == 4 else 1)
    )
    trainer.train()
    (alert,) = client.alerts(callback.run.id)
    assert (alert["step"], alert["layer"]) == (1, "transformer.h.0")
    label = str(int(seen[3][1])) if keeps_columns else None
    assert [(row["index"], row["label"]) for row in alert["rows"]] == [(3, label)]
    assert keeps_columns != any("remove_unused_columns=False" in each for each in notices.warnings)
    assert all(each.isfinite().all() for each in trainer.model.parameters())
