import secrets
import textwrap

import pytest

from tests.support.launchers import LAUNCHER, execute


@pytest.fixture(scope="module")
def launch(server):
    """Runs `layerwatch run ARGUMENTS`, and also gives its runs in the order of their making."""

    def run(*arguments, under=(), **options):
        project = secrets.token_hex(4)
        launcher = [*under, *LAUNCHER[1:]] if under else LAUNCHER
        place = ("--server", server.address, "--project", project)
        done = execute(*launcher, *place, *arguments, **options)
        done.runs = server.client.runs(project=project)[::-1]
        return done

    return run


@pytest.fixture
def written(tmp_path):
    def write(source, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return tmp_path / name

    return write
