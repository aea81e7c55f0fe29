"""Sets the launcher up in one process. Nothing heavy loads before the program imports torch."""

import atexit
import os
import sys
from functools import partial
from importlib import import_module
from types import ModuleType

from wrapt import register_post_import_hook

from layerwatch._base.notices import guarded
from layerwatch._launcher import command_line, scalars
from layerwatch._launcher.launch import Launch
from layerwatch._launcher.runs import Runs, say

# Each of these modules is patched by the `patch` of one of ours, once the program has imported it.
_PATCHED_BY = {
    "torch": "finder",
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


def start() -> None:
    if (launch := Launch.current()) is None:
        return
    runs = Runs.of_process = Runs(launch)
    command_line.listen()
    scalars.listen(runs)
    register_post_import_hook(guarded(runs.give_way_to_watch), "layerwatch._run.watch")
    for module, patcher in _PATCHED_BY.items():
        register_post_import_hook(partial(_patch, patcher, runs), module)
    atexit.register(_explain, launch, runs)


@guarded
def _patch(patcher: str, runs: Runs, module: ModuleType) -> None:
    import_module(f"{__package__}.{patcher}").patch(module, runs)


def _explain(launch: Launch, runs: Runs) -> None:
    if launch.is_first_process and not (launch.take_sign() or runs.has_found):
        reason = (
            runs.obstacle if "torch" in sys.modules else "the program ended without importing torch"
        )
        if os.environ.get("RANK", "0") == "0":
            say(f"found nothing to watch: {reason}")
