"""Torch's private names stand in one package, and layerwatch can do without each."""

import ast
import json
import subprocess
import sys

import pytest

from tests.support.training import ROOT, finish, script

CLIENT = ROOT / "client" / "layerwatch"
# Those of Python itself: `os._exit`, frames, locks and named tuples.
OF_PYTHON = {"_exit", "_getframe", "_current_frames", "_is_owned", "_fields", "_asdict", "_replace"}


def trees():
    return {path: ast.parse(path.read_text()) for path in CLIENT.rglob("*.py")}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_package_uses_a_private_name_that_is_not_layerwatchs_own():
    outside = {
        p: tree for p, tree in trees().items() if "_torch" not in p.relative_to(CLIENT).parts
    }
    nodes = [(path.name, node) for path, tree in outside.items() for node in ast.walk(tree)]
    own = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {
        n.attr for _, n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
    }
    own |= {
        n.target.id for _, n in nodes if isinstance(n, ast.AnnAssign) and hasattr(n.target, "id")
    }
    found = set()
    for file, node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            is_of_torch = ast.unparse(node).startswith(("torch.", "nn."))
            if is_of_torch or node.attr not in own | OF_PYTHON:
                found.add((file, ast.unparse(node)))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}".strip(".") for each in node.names]
            found |= {(file, p) for p in paths if p.startswith("torch.") and "._" in p}
    assert found == set()


def test_an_eager_program_never_loads_compile_support():
    source = """
        import sys, torch, layerwatch
        with layerwatch.watch(model := torch.nn.Linear(2, 2), server=False) as run:
            run.log(loss=model(torch.ones(2)).sum())
        assert len(run.dataframe()) == 5 or sys.exit(run.dataframe())
        assert not {"torch._dynamo", "layerwatch._torch.graphs"} & set(sys.modules)
    """
    finish(script(source))


def outcomes(*names):
    command = [sys.executable, "-m", "tests.client.without_a_name", *names]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    found = [json.loads(line) for line in result.stdout.splitlines()]
    assert [each["error"] for each in found if "error" in each] == []
    assert len(found) == max(len(names), 1), result.stderr
    return found


@pytest.fixture(scope="module")
def whole():
    (found,) = outcomes()
    assert found["said"] == [], "this torch lacks names that layerwatch uses"
    assert found["compiled"] == pytest.approx(found["eager"], rel=1e-4)
    return found


def assert_only_that_goes(whole, names, outcome):
    purposes = {whole["needed"][name] for name in names.split()}
    told = [line for line in outcome["said"] if "this torch lacks" in line]
    assert any(purpose in line for purpose in purposes for line in told), names
    assert not [line for line in outcome["said"] if "internal error" in line], names
    for how in ("eager", "compiled"):
        records = outcome[how]
        # A model whose layers do not report counts as a leaf, and so has its output's gradient.
        twins = {key: key.replace("  grad_output", " head grad_output") for key in records}
        expected = {key: whole[how][twin] for key, twin in twins.items()}
        assert records == pytest.approx(expected, rel=1e-4), names
        assert "2 head update weight" in records, names
        may_lose = {"layers' inputs, outputs and their gradients", "following a GradScaler"}
        may_lose |= {"records from inside compiled graphs"} if how == "compiled" else set()
        assert records.keys() == whole[how].keys() or purposes & may_lose, names


@pytest.mark.full
@pytest.mark.newest
def test_without_the_compilers_names_and_without_any(whole):
    of_compiler = [name for name in whole["needed"] if "_dynamo" in name or "_library" in name]
    groups = [" ".join(of_compiler), " ".join(whole["needed"])]
    without_compiler, without_any = outcomes(*groups)
    assert_only_that_goes(whole, groups[0], without_compiler)
    assert_only_that_goes(whole, groups[1], without_any)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_without_each_name_in_turn(whole):
    names = list(whole["needed"])
    assert len(names) > 30
    for name, outcome in zip(names, outcomes(*names), strict=True):
        assert_only_that_goes(whole, name, outcome)
