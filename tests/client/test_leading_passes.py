"""Passes between two steps: a teacher's lead into the next, and validation follows the last."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.reference import assert_matches, reference
from tests.support.training import batch, mlp, sgd, steps_of, train


def step_on(model, optimizer, x):
    train(model, optimizer, 1, inputs=lambda _: x)


def assert_inputs(records, expected):
    assert steps_of(records) == sorted(expected)
    for record in records:
        assert_matches(record, reference(*expected[record["step"]]))


@pytest.mark.parametrize("same_batch", [True, False])
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_teacher_belongs_to_its_students_step(watch, read, client, mode, same_batch):
    student, teacher = mlp(), mlp().train(mode == "train")
    run = watch({"student": student, "teacher": teacher}, optimizer := sgd(student), every=3)
    for step in range(8):
        x = batch(step)
        with torch.no_grad():
            teacher(x if same_batch else x + 1)
        step_on(student, optimizer, x)
        run.log(step=step)
    expected = {step: [batch(step) + (not same_batch)] for step in range(8)}
    assert_inputs(read(run, layer="teacher", kind="input"), expected)
    assert steps_of(read(run, layer="teacher.2", kind="output")) == [0, 3, 6]
    assert [r["step"] - r["mean"] for r in read(run, kind="metric")] == [0] * 8
    assert client.run(run.id)["last_step"] == 7


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_reference_pass_that_begins_in_mid_run(watch, read, mode):
    run = watch(model := mlp(), optimizer := sgd(model), every=1)
    for step in range(8):
        x = batch(step)
        if step >= 3:
            with torch.no_grad():
                model.train(mode == "train")(x)
        step_on(model.train(), optimizer, x)
    if mode == "train":
        expected = {step: [batch(step)] * (1 + (step >= 3)) for step in range(8)}
    else:
        expected = {step: [batch(step)] for step in range(3, 8)}
    assert_inputs(read(run, kind="input", phase=mode), expected)


def test_a_teacher_that_also_runs_in_validation(watch, read):
    student, teacher = mlp(), mlp().eval()
    run = watch({"student": student, "teacher": teacher}, optimizer := sgd(student), every=1)
    for step in range(4):
        with torch.no_grad():
            teacher(x := batch(step))
        step_on(student.train(), optimizer, x)
        if step == 1:
            with torch.no_grad():
                student.eval()(batch(9)), teacher(batch(9))
            student.train()
    expected = {step: [batch(step)] + [batch(9)] * (step == 1) for step in range(4)}
    assert_inputs(read(run, layer="teacher", kind="input"), expected)


def test_an_average_that_is_validated_now_and_then_stays_in_the_step_just_taken(watch, read):
    model = mlp()
    average = copy.deepcopy(model).eval()
    run = watch({"model": model, "average": average}, optimizer := sgd(model))
    for step in range(-1, 7):
        if step >= 0:
            step_on(model, optimizer, batch(step))
        if step % 3 == 2:
            with torch.no_grad():
                average(batch(9))
    assert steps_of(read(run, layer="average.2", kind="output")) == [0, 2, 5]


def test_a_second_look_at_the_batch_stays_in_its_step(watch, read, client):
    run = watch(model := mlp(), optimizer := sgd(model))
    for step in range(4):
        step_on(model, optimizer, x := batch(step))
        with torch.no_grad():
            model(x)
    assert_inputs(read(run, kind="input"), {step: [batch(step)] * 2 for step in range(4)})
    assert client.run(run.id)["last_step"] == 3


def test_validation_that_leaves_gradients_on_moves_no_count(watch, read, client):
    run = watch(model := mlp(), optimizer := sgd(model))
    for step in range(4):
        step_on(model.train(), optimizer, batch(step))
        if step % 2:
            run.log(val_loss=model.eval()(batch(9)).sum())
    assert steps_of(read(run, phase="eval")) == steps_of(read(run, kind="metric")) == [1, 3]
    assert client.run(run.id)["last_step"] == 3


def test_training_that_goes_on_in_eval_mode_keeps_its_count(watch, read):
    run = watch(model := mlp(), optimizer := sgd(model), every=1)
    for step in range(6):
        step_on(model.train(step < 3), optimizer, batch(step))
    assert_inputs(read(run, kind="input"), {step: [batch(step)] for step in range(6)})
    assert steps_of(read(run, kind="grad_output", phase="eval")) == [3, 4, 5]


def test_an_attack_in_eval_mode_is_part_of_its_step(watch, read):
    run = watch(model := mlp(), optimizer := sgd(model), every=2)
    for step in range(5):
        x = batch(step).requires_grad_()
        (direction,) = torch.autograd.grad(model.eval()(x).sum(), x)
        step_on(model.train(), optimizer, x.detach() + direction.sign())
    assert_inputs(read(run, kind="input", phase="eval"), {n: [batch(n)] for n in range(5)})
    assert steps_of(read(run, layer="2", phase="eval")) == [0, 2, 4]


def test_pefts_reference_pass_and_generation(watch, read, client):
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    adapters = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(LlamaForCausalLM(config), adapters).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    run, batches = watch(model, optimizer), torch.randint(32, (12, 4, 6))
    for step, ids in enumerate(batches):
        with torch.no_grad(), model.disable_adapter():
            model(input_ids=ids)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        if step % 4 == 3:
            model.eval().generate(input_ids=ids[:1], max_new_tokens=2, pad_token_id=0)
            model.train()
    found = read(run, layer="", kind="input", tensor="input_ids", phase="train")
    assert_inputs(found, {step: [ids, ids] for step, ids in enumerate(batches)})
    assert steps_of(read(run, phase="eval")) == [3, 7, 11]
    assert client.run(run.id)["last_step"] == 11
