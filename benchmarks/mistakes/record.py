"""Records some of the set-ups as a spool, which the tests replay without training anything."""

import argparse
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.mistakes.catalogue import SETUPS

# Each with about as many steps as its detector needs.
RECORDED = {
    "Trainer, Llama: padding that is masked": 60,
    "Trainer, Llama: labels shifted in the dataset too": 31,
    "Trainer, Llama: labels that are the padded ids": 41,
    "Trainer, Llama: weights in bfloat16": 71,
    "Trainer, Llama: a high rate without warm-up": 61,
    "Trainer, PEFT: LoRA": 51,
    "Trainer, PEFT: adapters that stay frozen": 51,
    "Trainer, Mixtral: a balancing loss with the wrong sign": 211,
    "Trainer, BERT: masked tokens": 41,
    "Trainer, BERT: a language model that is no decoder": 31,
    "Lightning, digits and tables: an error that broadcasts": 21,
    "Lightning, digits and tables: a decay at each step": 160,
    "Lightning, digits and tables: a stream with two workers": 70,
    "Lightning, digits and tables: classes, in one order": 130,
    "Lightning, digits and tables: weights that are reset each epoch": 80,
    "Lightning, text: an autoencoder of tokens": 31,
    "Lightning, text: a recurrent model without a shift": 31,
    "Stable-Baselines3: DQN": 100,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="such as tests/signals/recordings.tar.xz")
    archive = parser.parse_args().archive
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", LAYERWATCH_DIR=folder),
        mock.patch("layerwatch._run.watch.environment", dict),
    ):
        for name, steps in RECORDED.items():
            # The tag says what must be found. No detector reads a histogram.
            options = {"tags": SETUPS[name].rule or "healthy", "config": {}, "histograms_every": 0}
            SETUPS[name].run(0, steps, server="offline", project="recorded", **options)
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(Path(folder) / "spool", "spool", filter=_without_owner)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    main()
