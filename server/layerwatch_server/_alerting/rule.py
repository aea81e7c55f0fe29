"""A user's own rule, as it is written in a request or in the configuration file."""

import hashlib
import re
from fnmatch import fnmatchcase
from typing import Annotated, Self

from msgspec.structs import replace
from pydantic import Field, field_validator, model_validator

from layerwatch_proto import limits
from layerwatch_proto.fields import FieldName
from layerwatch_proto.messages import Phase, RecordKind, Severity
from layerwatch_server._alerting.detector import Settings
from layerwatch_server._alerting.finding import Finding
from layerwatch_server._store.rows import SeriesName

Name = Annotated[str, Field(max_length=limits.NAME_CHARS)]

# These say which runs a rule applies to, and how its alerts read. The rest say when it fires.
_BESIDE_CONDITION = {"name", "project", "run", "tags", "enabled", "severity", "advice"}


class Rule(Settings):
    """A user's own rule, which fires while any record that it selects meets its condition."""

    name: str = Field(max_length=100, description="Letters, digits, `_`, `-` and `.`.")
    project: Name = Field(default="*", description="One project's name, or `*` for all.")
    run: Name = Field(default="*", description="A glob for the run's name or id.")
    tags: list[Name] = Field(
        default=[], max_length=limits.TAGS, description="The run must have them all."
    )
    layer: Name = Field(default="*", description="A name or a glob. Empty for the model itself.")
    kind: RecordKind | None = None
    tensor: Name = Field(default="*", description="A name or a glob, as of a metric.")
    phase: Phase | None = None
    field: FieldName = "mean"
    above: float | None = None
    below: float | None = None
    ratio_above: float | None = Field(
        default=None, gt=0, description="Against the series' own baseline."
    )
    ratio_below: float | None = Field(default=None, gt=0)
    baseline_records: int = Field(
        default=20, ge=1, le=10**9, description="How many it is the mean of."
    )
    absent: bool = Field(default=False, description="Fire when records stop coming, or never come.")
    for_steps: int = Field(default=0, ge=0, le=limits.LARGEST_COUNT)
    for_seconds: float = Field(default=0.0, ge=0)
    severity: Severity = "warning"
    advice: str = Field(default="", max_length=500, description="Ends the alert's message.")

    @field_validator("name")
    @classmethod
    def _is_one_word(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]*", name := name.strip()):
            raise ValueError(
                "must be one word of letters, digits and `_`, with `-` or `.` inside it, "
                "such as `loud-attention`"
            )
        return name

    @model_validator(mode="after")
    def _has_one_condition(self) -> Self:
        pairs = {
            "above": (self.above, self.below),
            "ratio_above": (self.ratio_above, self.ratio_below),
        }
        given = [name for name, pair in pairs.items() if pair != (None, None)]
        if len(given) + self.absent != 1:
            raise ValueError(
                "give one condition: `above` or `below`, `ratio_above` or `ratio_below`, "
                "or `absent`"
            )
        for name, (above, below) in pairs.items():
            if above is not None and below is not None and below > above:
                raise ValueError(
                    f"`{name}` is under `{name.replace('above', 'below')}`, so it would always fire"
                )
        if self.absent and not (self.for_steps or self.for_seconds):
            raise ValueError("`absent` needs `for_steps` or `for_seconds`")
        return self

    @property
    def condition(self) -> str:
        text = self.model_dump_json(exclude=_BESIDE_CONDITION, exclude_defaults=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def applied_to(self, finding: Finding) -> Finding:
        condition = finding.condition or self.condition
        return replace(finding, severity=self.severity, advice=self.advice, condition=condition)

    def selects(self, name: SeriesName) -> bool:
        is_named = matches(name.layer, self.layer) and matches(name.tensor, self.tensor)
        # A rule for any tensor is not meant for bytes and seconds.
        is_plain = name.kind != "state" and (name.kind != "signal" or self.tensor == name.tensor)
        is_kind = self.kind == name.kind or (self.kind is None and is_plain)
        return is_named and is_kind and self.phase in (None, name.phase)


def matches(text: str, pattern: str) -> bool:
    return text == pattern or fnmatchcase(text, pattern)
