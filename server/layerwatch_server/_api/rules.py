"""Routes for users' rules, the built-in detectors' settings, and backtests."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, HTTPException, Query

from layerwatch_proto import limits
from layerwatch_server._access import ALL_PROJECTS
from layerwatch_server._alerting import policy
from layerwatch_server._alerting.backtest import backtest
from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.policy import Policy
from layerwatch_server._alerting.rule import Rule
from layerwatch_server._alerting.rule_registry import RuleRegistry
from layerwatch_server._api import alert_models as models
from layerwatch_server._api.models import Page
from layerwatch_server._api.parameters import (
    Name,
    TheCaller,
    TheRun,
    TheServices,
    TheStores,
    TheWriter,
    scope_of,
)
from layerwatch_server._api.traffic import ConcurrencyLimit

router = APIRouter(tags=["rules"])


async def _rule_registry(services: TheServices) -> RuleRegistry:
    return services.rule_registry


TheRuleRegistry = Annotated[RuleRegistry, Depends(_rule_registry)]
_PROJECT = "A name, or `*` for all. By default, the token's."
Project = Annotated[str | None, Query(max_length=limits.NAME_CHARS, description=_PROJECT)]


@router.get("/rules", response_model=Page[models.RuleInForce])
def list_rules(rule_registry: TheRuleRegistry, caller: TheCaller, project: Name = None) -> Any:
    """The users' rules that apply to the caller's projects, or to one of them."""
    chosen = [
        rule
        for _, rule in sorted(rule_registry.policy.rules.items())
        if rule.project == ALL_PROJECTS
        or (project in (None, rule.project) and caller.sees(rule.project))
    ]
    return {"items": [_in_force(rule, rule_registry) for rule in chosen], "next": None}


@router.post("/rules", response_model=models.RuleInForce)
def put_rule(
    rule: Rule,
    rule_registry: TheRuleRegistry,
    writer: TheWriter,
    replace: Annotated[bool, Query(description="If false, a name in use is refused.")] = True,
) -> Any:
    """Add a rule, or replace the one with its project and name. Running jobs get it at once."""
    project = scope_of(rule.project if "project" in rule.model_fields_set else None, writer)
    rule_registry.put_rule(rule := rule.model_copy(update={"project": project}), replace)
    return _in_force(rule, rule_registry)


@router.delete("/rules/{name}", status_code=204)
def remove_rule(
    name: str, rule_registry: TheRuleRegistry, writer: TheWriter, project: Project = None
) -> None:
    """Its alerts resolve."""
    project = scope_of(project, writer)
    if not rule_registry.remove_rule(project, name):
        raise HTTPException(404, f"the project {project!r} has no rule called {name[:100]!r}")


@router.get("/detectors", response_model=Page[models.Detector])
def list_detectors(
    rule_registry: TheRuleRegistry, caller: TheCaller, project: Project = None
) -> Any:
    """The built-in detectors."""
    is_general = project == ALL_PROJECTS or (project is None and len(caller.projects or ()) != 1)
    project = ALL_PROJECTS if is_general else scope_of(project, caller)
    return {"items": [_detector(name, project, rule_registry) for name in DETECTORS], "next": None}


@router.put("/detectors/{name}", response_model=models.Detector)
def tune_detector(
    name: str,
    settings: Annotated[dict[str, Any], Body()],
    rule_registry: TheRuleRegistry,
    writer: TheWriter,
    project: Project = None,
) -> Any:
    """Replace the settings that were given this way. `{}` takes them back."""
    project = scope_of(project, writer)
    name, tuning = policy.checked(name, settings)
    rule_registry.tune(project, name, tuning)
    return _detector(name, project, rule_registry)


@router.post(
    "/runs/{id}/backtest",
    response_model=models.BacktestResult,
    dependencies=[Depends(ConcurrencyLimit("backtests", in_all=2, each=1))],
)
def backtest_run(
    run: TheRun,
    stores: TheStores,
    rule_registry: TheRuleRegistry,
    body: models.Backtest | None = None,
) -> Any:
    """What rules would have raised on a stored run. Nothing is saved or sent."""
    body = body or models.Backtest()
    detectors = dict(policy.checked(*each) for each in body.detectors.items())
    # A rule is tried on this run, whichever runs it selects.
    here = {"project": run.project, "run": "*", "tags": [], "enabled": True}
    rules = policy.keyed([rule.model_copy(update=here) for rule in body.rules])
    tunings = {(run.project, name): {"enabled": True, **each} for name, each in detectors.items()}
    trial = rule_registry.policy.overlaid(Policy(rules, tunings))
    only = {*detectors, *(rule.name for rule in body.rules)} or None
    errors: dict[str, str] = {}
    return {"items": backtest(stores, run, trial, only, errors), "rule_errors": errors}


def _in_force(rule: Rule, rule_registry: RuleRegistry) -> dict[str, Any]:
    is_from_file = (rule.project, rule.name) in rule_registry.from_file.rules
    return rule.model_dump() | {"source": "file" if is_from_file else "api"}


def _detector(name: str, project: str, rule_registry: RuleRegistry) -> dict[str, Any]:
    settings = rule_registry.policy.settings(project, name)
    return {
        "name": name,
        "description": DETECTORS[name].__doc__,
        "settings": settings.model_dump(),
        "tuned": rule_registry.tunings.get((project, name), {}),
        "settings_schema": settings.model_json_schema(),
    }
