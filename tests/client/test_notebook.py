"""`run.show()`."""

import pytest

from tests.support.training import finish, mlp, script

CELLS = """
import sys
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

shell = InteractiveShell.instance()
shell.run_cell("import layerwatch, torch")
shell.run_cell(f"run = layerwatch.watch(torch.nn.ReLU(), server={sys.argv[1]!r})")
for cell in ("run.show()", "run.show(); more = 1"):
    with capture_output() as captured:
        shell.run_cell(cell, store_history=True)
    print([each.data["text/html"][:7] for each in captured.outputs])
"""


def test_a_cell_shows_it_once_wherever_it_is_called(server, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    assert finish(script(CELLS, server.address))[0].splitlines() == ["['<iframe']"] * 2


def test_its_address(watch, offline, server, own_server, monkeypatch):
    run = watch(mlp(), id='"><b a')
    assert repr(run.show()) == f"{server.url}/#/runs/%22%3E%3Cb%20a"
    monkeypatch.setenv("LAYERWATCH_URL", "https://lab.example.org/watch/")
    assert run.show().url.startswith("https://lab.example.org/watch/#/")
    with pytest.raises(ValueError, match="must look like"):
        run.show("javascript:alert(1)")
    for serverless in (offline(mlp()), watch(mlp(), server="offline")):
        with pytest.raises(RuntimeError, match="no server"):
            serverless.show()

    monkeypatch.delenv("LAYERWATCH_URL")
    own_server.configure('public_url = "https://public.example.org"').start()
    run = watch(mlp(), server=own_server.address)
    assert run.show().url == f"https://public.example.org/#/runs/{run.id}"
