"""How both sides tell apart the trials that share one id, and name their runs."""

import hashlib
import json
import re
from collections.abc import Collection

from layerwatch_proto import limits
from layerwatch_proto.configs import flattened

_SUFFIX_CHARS = 8
# These entries differ between a job's processes, or between its launches.
_INCIDENTAL = re.compile(r"(.*\.)?(pid|hostname|worker_id|master_addr|master_port|logging_dir)")
# So do these, where they hold the process's own number. A nested `rank` may be LoRA's.
_NUMBERED = re.compile(
    r"((dist|distributed|ddp)\.)?rank"
    r"|(.*\.)?((local|global|node|world)_?rank|(local_)?process_index|procid|device|gpu(_id)?)"
)


def trial_key(name: str | None, config: str, ranks: Collection[int]) -> str:
    """A digest of the name that the user gave and of the config, in whatever order its keys are.

    `ranks` are the process's numbers: in its job, on its node, and that of its node.
    """
    own = {f"{prefix}{rank}" for rank in ranks for prefix in ("", "cuda:")}
    entries = sorted(
        (key, json.dumps(value, sort_keys=True))
        for key, value in flattened(json.loads(config))
        if not (_INCIDENTAL.fullmatch(key) or (_NUMBERED.fullmatch(key) and str(value) in own))
    )
    return _digest(json.dumps([name, entries]))[:32]


def derived_id(asked: str, seed: str) -> str:
    """The id that was asked for, with a suffix that follows from the seed."""
    return f"{_stem(asked)}-{_digest(seed)[:_SUFFIX_CHARS]}"


def is_derived(run_id: str, asked: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(_stem(asked))}-[0-9a-f]{{{_SUFFIX_CHARS}}}", run_id))


def _stem(asked: str) -> str:
    return asked[: limits.RUN_ID_CHARS - _SUFFIX_CHARS - 1]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
