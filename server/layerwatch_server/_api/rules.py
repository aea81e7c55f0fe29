"""Routes for users' rules, the built-in detectors' settings, and backtests."""

import threading
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, HTTPException, Query, Request

from layerwatch_proto import limits
from layerwatch_server._alerting import policy
from layerwatch_server._alerting.backtest import backtest
from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.policy import ALL_PROJECTS, Policy
from layerwatch_server._alerting.rule import Rule
from layerwatch_server._alerting.rulebook import Rulebook
from layerwatch_server._api import alert_models as models
from layerwatch_server._api.models import Page
from layerwatch_server._api.parameters import Name, TheRun, TheStores

router = APIRouter(tags=["rules"])

# A backtest competes with ingest for the interpreter.
_backtests = threading.Semaphore(2)


async def _rulebook(request: Request) -> Rulebook:
    rulebook: Rulebook = request.app.state.rulebook
    return rulebook


TheRulebook = Annotated[Rulebook, Depends(_rulebook)]
Project = Annotated[str, Query(max_length=limits.NAME_CHARS, description="A name, or `*` for all.")]


@router.get("/rules", response_model=Page[models.RuleInForce])
def list_rules(rulebook: TheRulebook, project: Name = None) -> Any:
    """All users' rules, or those that apply to a project."""
    rules = [rule for _, rule in sorted(rulebook.policy.rules.items())]
    chosen = [rule for rule in rules if project is None or rule.project in (ALL_PROJECTS, project)]
    return {"items": [_in_force(rule, rulebook) for rule in chosen], "next": None}


@router.post("/rules", response_model=models.RuleInForce)
def put_rule(rule: Rule, rulebook: TheRulebook) -> Any:
    """Add a rule, or replace the one with its project and name. Running jobs get it at once."""
    rulebook.put_rule(rule)
    return _in_force(rule, rulebook)


@router.delete("/rules/{name}", status_code=204)
def remove_rule(name: str, rulebook: TheRulebook, project: Project = ALL_PROJECTS) -> None:
    """Its alerts in running jobs resolve."""
    if not rulebook.remove_rule(project, name):
        raise HTTPException(404, f"the project {project!r} has no rule called {name[:100]!r}")


@router.get("/detectors", response_model=Page[models.Detector])
def list_detectors(rulebook: TheRulebook, project: Project = ALL_PROJECTS) -> Any:
    """The built-in detectors."""
    return {"items": [_detector(name, project, rulebook) for name in DETECTORS], "next": None}


@router.put("/detectors/{name}", response_model=models.Detector)
def tune_detector(
    name: str,
    settings: Annotated[dict[str, Any], Body()],
    rulebook: TheRulebook,
    project: Project = ALL_PROJECTS,
) -> Any:
    """Replace the settings that were given this way. `{}` takes them back."""
    rulebook.tune(project, name, settings)
    return _detector(name, project, rulebook)


@router.post("/runs/{id}/backtest", response_model=models.BacktestResult)
def backtest_run(
    run: TheRun, stores: TheStores, rulebook: TheRulebook, body: models.Backtest | None = None
) -> Any:
    """What rules would have raised on a stored run. Nothing is saved or sent."""
    body = body or models.Backtest()
    for name, tuning in body.detectors.items():
        policy.tuned(name, tuning)
    # A rule is tried on this run, whichever runs it selects.
    here = {"project": run.project, "run": "*", "tags": [], "enabled": True}
    rules = policy.keyed([rule.model_copy(update=here) for rule in body.rules])
    tunings = {
        (run.project, name): {"enabled": True} | each for name, each in body.detectors.items()
    }
    trial = rulebook.policy.overlaid(Policy(rules, tunings))
    only = {*body.detectors, *(rule.name for rule in body.rules)} or None
    if not _backtests.acquire(blocking=False):
        raise HTTPException(429, "two backtests are running already", {"Retry-After": "5"})
    try:
        errors: dict[str, str] = {}
        return {"items": backtest(stores, run, trial, only, errors), "rule_errors": errors}
    finally:
        _backtests.release()


def _in_force(rule: Rule, rulebook: Rulebook) -> dict[str, Any]:
    is_from_file = (rule.project, rule.name) in rulebook.from_file.rules
    return rule.model_dump() | {"source": "file" if is_from_file else "api"}


def _detector(name: str, project: str, rulebook: Rulebook) -> dict[str, Any]:
    settings = rulebook.policy.settings(project, name)
    return {
        "name": name,
        "description": DETECTORS[name].__doc__,
        "settings": settings.model_dump(),
        "settings_schema": settings.model_json_schema(),
    }
