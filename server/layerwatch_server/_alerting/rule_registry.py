"""The policy in force: that of the configuration file, under what was set over HTTP."""

import json
import threading

from layerwatch_server._alerting.policy import Policy, PolicyError, Tuning, keyed
from layerwatch_server._alerting.rule import Rule
from layerwatch_server._store.control import ControlStore

MOST_RULES = 1000


class RuleRegistry:
    """Holds the policy in force, from the configuration file and from requests.

    Any thread may change it. `policy` is replaced whole, so a reader needs no lock.
    """

    def __init__(self, control: ControlStore) -> None:
        self.from_file = Policy()
        self._policies = control.policies
        self._lock = threading.Lock()
        self._load()

    def use_file(self, policy: Policy) -> None:
        with self._lock:
            self.from_file = policy
            self._load()

    def put_rule(self, rule: Rule, may_replace: bool = True) -> None:
        (key,) = keyed([rule])
        with self._lock:
            if key in self.from_file.rules:
                raise PolicyError(
                    f"`name`: {rule.name} is in the configuration file; change it there"
                )
            if key in self.policy.rules and not may_replace:
                raise PolicyError(f"`name`: there is a rule called {rule.name} already")
            count = sum(project == rule.project for project, _ in self.policy.rules)
            if key not in self.policy.rules and count >= MOST_RULES:
                raise PolicyError(f"a project has at most {MOST_RULES} rules")
            self._policies.put("rule", *key, rule.model_dump_json(exclude_unset=True))
            self._load()

    def tune(self, project: str, detector: str, tuning: Tuning) -> None:
        """Takes what `policy.checked` gives."""
        with self._lock:
            self._policies.put("detector", project, detector, json.dumps(tuning))
            self._load()

    def remove_rule(self, project: str, name: str) -> bool:
        with self._lock:
            if (project, name) in self.from_file.rules:
                raise PolicyError(f"`name`: {name} is in the configuration file; remove it there")
            was_there = self._policies.remove("rule", project, name)
            self._load()
        return was_there

    def _load(self) -> None:
        rules = {key: Rule.model_validate_json(body) for key, body in self._policies.all("rule")}
        tunings = {key: json.loads(body) for key, body in self._policies.all("detector")}
        self.tunings = tunings
        overlaid = self.from_file.overlaid(Policy(rules, tunings))
        self.policy = Policy({**rules, **self.from_file.rules}, overlaid.tunings)
