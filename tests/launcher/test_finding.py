"""What the launcher finds in programs that know nothing of it, against the same without it."""

import re
import sys

import pytest

from tests.launcher import programs
from tests.launcher.programs import STEPS
from tests.support.launchers import execute, quiet_trackers, torchrun_command
from tests.support.marks import full_rows
from tests.support.ports import free_port

# Each program's runs: what the launcher says of it, and a layer that learns.
EXPECTED = {
    "plain": [("Sequential with AdamW", "0")],
    "gan": [("generator, critic with Adam", "generator.0")],
    "sweep": [("Sequential with SGD", "0")] * 2,
    "two_phases": [("Sequential with SGD", "2")],
    "compiled": [("Sequential with SGD", "0")],
    "compiled_step": [("Sequential with SGD", "0")],
    "trainer": [("LlamaForCausalLM under its trainer", "model.layers.1.mlp.up_proj")],
    "trl": [
        (
            "PeftModelForCausalLM under its trainer",
            "base_model.model.model.layers.0.self_attn.q_proj.lora_B.default",
        )
    ],
    "diffusers": [("UNet2DModel with AdamW", "conv_in")],
    "lightning": [("BoringModel under its trainer", "layer")],
    "stable_baselines": [("ActorCriticPolicy with Adam", "action_net")],
}
ARGUMENTS = ("--api-key", "hunter2", "--code", 3)


def compare(launch, client, names):
    alone = execute(sys.executable, programs.__file__, *names, *ARGUMENTS, code=3)
    done = launch(programs.__file__, *names, *ARGUMENTS, code=3)
    # DeepSpeed prints the time as Accelerate imports it.
    printed = [re.sub(r"\[20\d\d-.*?\]", "", each.output) for each in (done, alone)]
    assert printed[0] == printed[1] != ""
    expected = [each for name in names for each in EXPECTED[name]]
    said = [each for each in done.said if " alert " not in each]
    for line, run, (what, layer) in zip(said, done.runs, expected, strict=True):
        assert line.startswith(f"layerwatch: watching {what} as run '{run['name']}': http://")
        assert line.endswith(f"/#/runs/{run['id']}")
        assert run["last_step"] == STEPS - 1, what
        for kind in ("output", "grad_output", "param", "param_grad", "update"):
            steps = {r["step"] for r in client.records(run["id"], layer=layer, kind=kind)}
            assert steps >= {0, 10}, (what, kind)
        assert len(client.records(run["id"], kind="signal", tensor="loss")) == STEPS, what
    owners = [name for name in names for _ in EXPECTED[name]]
    return dict(zip(owners, done.runs, strict=True))


@pytest.fixture(scope="module")
def runs(launch, server):
    return compare(launch, server.client, list(EXPECTED))


@pytest.mark.full
@pytest.mark.parametrize("name", EXPECTED)
def test_each_program_alone_is_found_and_unchanged(launch, client, name):
    compare(launch, client, [name])


def metrics(client, run):
    return {(r["tensor"], r["step"]): r["mean"] for r in client.records(run["id"], kind="metric")}


def test_programs_in_one_process_are_found_and_unchanged(client, runs):
    assert [run["name"] for run in runs.values()][:3] == ["programs", "programs-2", "programs-4"]

    # The config is what was parsed, with its defaults, beside a trainer's own.
    config = runs["trainer"]["config"]
    assert (config["rate"], config["code"], config["training"]["max_steps"]) == (0.5, 3, STEPS)
    assert "hunter2" not in str(config)

    # The scaler is found, and so is what goes to TensorBoard.
    logged = metrics(client, runs["plain"])
    found = client.records(runs["plain"]["id"], kind="signal", tensor="loss")
    assert [r["mean"] for r in found] == [logged["train/loss", step] for step in range(STEPS)]
    assert (logged["rates/a", 3], logged["rates/b", 3]) == (1, 2)
    assert ("train/value_loss", 7) in metrics(client, runs["stable_baselines"])

    # What a trainer logs comes once, through the callback.
    names = {name for name, _ in metrics(client, runs["trainer"])}
    assert "loss" in names
    assert "train/loss" not in names


def test_a_loop_without_an_optimizer_is_found_by_its_backward_passes(launch, client):
    (run,) = launch("--every", 1, programs.__file__, "by_hand").runs
    steps = [r["step"] for r in client.records(run["id"], layer="0", kind="grad_output")]
    assert steps == list(range(3, STEPS))


def test_scalars_for_wandb_and_mlflow_are_picked_up(launch, client, written, tmp_path):
    program = written(f"""
        import mlflow, torch, wandb
        mlflow.set_tracking_uri("file://{tmp_path}/mlruns")
        wandb.init(mode="offline", dir="{tmp_path}")
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(2):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            wandb.log({{"a": step, "b": {{"c": torch.tensor(5)}}, "text": "no", "list": [1, 2]}})
            mlflow.log_metric("d", 7, step=99)
            mlflow.log_metrics({{"e": 8}})
    """)
    done = launch(program, MLFLOW_ALLOW_FILE_STORE="true", **quiet_trackers(tmp_path))
    expected = {"a": 1, "b/c": 5, "d": 7, "e": 8}
    assert {n: x for (n, step), x in metrics(client, done.runs[0]).items() if step == 1} == expected
    assert len(done.said) == 1


@pytest.mark.parametrize("how", ["watch", "callback"])
def test_a_program_that_watches_itself_is_left_alone(launch, server, written, how):
    program = written(f"""
        import torch, layerwatch
        from tests.launcher import programs
        own = dict(server="{server.address}", name="own {how}")
        if "{how}" == "watch":
            model = programs.mlp()
            optimizer = torch.optim.SGD(model.parameters())
            layerwatch.check_model(model, torch.randn(8, 4))
            with layerwatch.watch(model, optimizer, **own):
                programs.fit(model, optimizer)
        else:
            from layerwatch.integrations.lightning import LayerwatchCallback
            programs.lightning(callbacks=[LayerwatchCallback(**own)])
        programs.gan()
    """)
    done = launch(program, PYTHONPATH=".")
    assert (done.runs, done.said) == ([], [])
    assert [run["last_step"] for run in server.client.runs(name=f"own {how}")] == [STEPS - 1]


def test_a_run_that_is_left_behind_finishes_and_may_go_on(launch, client, written):
    program = written(f"""
        import sys, time, torch, layerwatch
        from tests.launcher.programs import fit, mlp
        first, second = mlp(), mlp(3, 4, 7)
        optimizer = torch.optim.SGD(first.parameters())
        fit(first, optimizer, 5)
        sys.modules["layerwatch._launcher.trainings"]._IDLE_SECONDS = 0
        fit(second, torch.optim.SGD(second.parameters()), 5)
        client = layerwatch.Client("{client.url}")
        while client.runs(name="left behind")[0]["state"] != "finished":
            time.sleep(0.05)
        fit(first, optimizer, 5)
    """)
    first, second = launch("--name", "left behind", "--every", 1, program, PYTHONPATH=".").runs
    steps = [r["step"] for r in client.records(first["id"], layer="0", kind="output")]
    assert steps == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert (second["name"], first["state"], second["state"]) == ("left behind-2", *["finished"] * 2)


def test_serving_is_watched_on_request(launch, client, written):
    program = written("""
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 3)).eval()
        with torch.inference_mode():
            for _ in range(5):
                model(torch.ones(1, 2))
    """)
    (run,) = launch("--mode", "serve", program).runs
    assert sum(record["numel"] for record in client.records(run["id"], kind="output")) == 15


DISTRIBUTED = """
    import torch, torch.distributed as dist
    from tests.launcher.programs import fit, mlp
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    torch.manual_seed(dist.get_rank())
    fit(model, torch.optim.SGD(model.parameters()))
    dist.destroy_process_group()
"""


def accelerate_command():
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes=2",
        "--multi_gpu",
    ]
    return [*command, "--num_machines=1", f"--main_process_port={free_port()}"]


@pytest.mark.parametrize(
    ("command", "is_under"),
    [
        (torchrun_command, True),
        (accelerate_command, False),
        *full_rows((torchrun_command, False), (accelerate_command, True)),
    ],
)
def test_ranks_form_one_run_under_and_around_a_launcher(launch, client, written, command, is_under):
    program = written(DISTRIBUTED)
    around, under = ([], command()) if is_under else (command(), [])
    done = launch(*around, program, under=under, PYTHONPATH=".")
    (run,), (line,) = done.runs, done.said
    assert (run["world_size"], run["state"], run["name"]) == (2, "finished", "train")
    assert run["id"] in line
    assert client.records(run["id"], layer="0", kind="output")[-1]["numel"] == 2 * 8 * 8


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_child_processes_that_train_have_their_own_runs(launch, written, method):
    program = written(f"""
        import multiprocessing
        from tests.launcher import programs
        if __name__ == "__main__":
            for _ in range(2):
                child = multiprocessing.get_context("{method}").Process(target=programs.gan)
                child.start()
                child.join()
    """)
    done = launch(program, "--depth", 3, PYTHONPATH=".")
    told = [(run["state"], run["last_step"], run["config"]) for run in done.runs]
    assert told == [("finished", STEPS - 1, {"depth": 3})] * 2
    assert len(done.said) == 2


def test_sharded_trainers_get_their_callbacks(launch, client, written):
    program = written("""
        import torch
        from tests.launcher import programs
        from tests.support.launchers import deepspeed_on_gloo
        deepspeed = deepspeed_on_gloo()
        torch.distributed.init_process_group("gloo")
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}}
        model = programs.mlp()
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
        )
        for _ in range(programs.STEPS):
            engine.backward(engine(torch.randn(8, 4)).square().mean())
            engine.step()
        config |= {"zero_optimization": {"stage": 3}}
        programs.trainer(deepspeed=config, use_cpu=False, optim="adamw_torch", report_to="none")
    """)
    done = launch(*torchrun_command(), program, PYTHONPATH=".")
    for run, (layer, size) in zip(done.runs, [("0", 32), ("lm_head", 512)], strict=True):
        for kind in ("param", "param_grad", "update"):
            found = client.records(run["id"], layer=layer, kind=kind, tensor="weight")
            assert [(r["step"], r["numel"], r["complete"]) for r in found][:2] == [
                (0, size, True),
                (10, size, True),
            ]
        assert (run["skipped"], run["last_step"]) == ({}, STEPS - 1)
