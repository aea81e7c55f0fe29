"""Which detectors and rules apply to a run, and with which settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from layerwatch_server._access import ALL_PROJECTS
from layerwatch_server._alerting.detector import Settings
from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.rule import Rule, matches
from layerwatch_server._alerting.user_input import explain, plain_name, suggestion

Tuning = Mapping[str, Any]


class PolicyError(ValueError):
    """What is wrong with a rule or a setting, beginning with the field's name."""


@dataclass(frozen=True)
class Policy:
    """A set of users' rules and detectors' settings. It never changes, so threads can share it."""

    # Both by project and name.
    rules: Mapping[tuple[str, str], Rule] = field(default_factory=dict)
    tunings: Mapping[tuple[str, str], Tuning] = field(default_factory=dict)

    def overlaid(self, other: "Policy") -> "Policy":
        tunings = dict(self.tunings)
        for key, tuning in other.tunings.items():
            tunings[key] = {**tunings.get(key, {}), **tuning}
        return Policy({**self.rules, **other.rules}, tunings)

    def settings(self, project: str, detector: str) -> Settings:
        general, own = (self.tunings.get((each, detector), {}) for each in (ALL_PROJECTS, project))
        return tuned(detector, {**general, **own})

    def for_run(
        self, project: str, run_id: str, name: str, tags: Sequence[str]
    ) -> dict[str, Settings]:
        """A project's rule takes the place of a general one of the same name."""
        chosen = {detector: self.settings(project, detector) for detector in DETECTORS}
        for scope in (ALL_PROJECTS, project):
            for rule in self.rules.values():
                is_named = matches(name, rule.run) or matches(run_id, rule.run)
                if rule.project == scope and is_named and set(rule.tags) <= set(tags):
                    chosen[rule.name] = rule
        return {rule: settings for rule, settings in chosen.items() if settings.enabled}


def tuned(detector: str, tuning: Tuning) -> Settings:
    defaults = DETECTORS[detector].defaults
    try:
        return defaults.model_validate(tuning) if tuning else defaults
    except ValidationError as error:
        raise PolicyError(explain(error.errors(), detector)) from None


def checked(detector: str, tuning: Tuning) -> tuple[str, Tuning]:
    """A detector's name and settings as a user wrote them, in the spelling that is stored."""
    if (name := plain_name(detector)) not in DETECTORS:
        hint = suggestion(name, DETECTORS)
        raise PolicyError(f"`{detector[:100]}` is not one of the detectors; {hint}")
    return name, tuned(name, tuning).model_dump(exclude_unset=True)


def keyed(rules: Sequence[Rule]) -> dict[tuple[str, str], Rule]:
    found: dict[tuple[str, str], Rule] = {}
    for rule in rules:
        if rule.name in DETECTORS:
            raise PolicyError(f"`name`: {rule.name} is the name of a built-in detector")
        if found.setdefault((rule.project, rule.name), rule) is not rule:
            raise PolicyError(f"`name`: there are two rules called {rule.name}")
    return found
