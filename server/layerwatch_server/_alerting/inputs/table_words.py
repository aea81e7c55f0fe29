"""Puts into words how the columns of a table have changed."""

from typing import NamedTuple

import numpy as np

from layerwatch_proto import limits, profiles
from layerwatch_proto.messages import Feature, Profile
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.finding import Finding, Plot, number, times
from layerwatch_server._alerting.inputs.change_test import ABOVE, BELOW, EQUAL, MISSING
from layerwatch_server._alerting.inputs.table_tracker import Change, ScoredProfile

_MOST_IN_MESSAGE = 3
# Two distributions are alike within this distance.
_ALIKE = 0.13
_FROZEN_SHARE, _NEW_SHARE, _NOTABLE_SHARE = 0.9, 0.015, 0.05
_LEAST_FACTOR = 1.15
_MOST_CATEGORIES = 64
_AGAINST = {
    "pinned": " The baseline is pinned.",
    "reference": " The baseline is the reference run.",
}


class Account(NamedTuple):
    """How one column has changed, in words and in one pair of numbers."""

    # What follows its name.
    said: str
    advice: str
    measure: str
    observed: float
    expected: float


def title(index: int, name: str | None, noun: str, tensor: str) -> str:
    return f"{noun} {index} of `{tensor}`" if name is None else f"the {noun} `{name}`"


def finding_of(scored: ScoredProfile, changes: list[Change]) -> Finding:
    profile, named = scored.profile, changes[: limits.FEATURES_NAMED]
    noun = "channel" if profile.kind == "channels" else "column"
    titles = [title(c.column, _name(profile, c), noun, scored.name.tensor) for c in named]
    accounts = [_account(each, named, titles) for each in named]
    told = [f"{a} {b.said}" for a, b in zip(titles, accounts, strict=True)][:_MOST_IN_MESSAGE]
    if len(changes) > len(told):
        told.append(f"{len(changes) - len(told)} more changed too")
    since, first = (
        min((each.since for each in changes), key=lambda m: (m.step, m.number or 0)),
        accounts[0],
    )
    opening = "By" if changes[0].against == "first" else "Since about"
    advice = first.advice
    if len(changes) > max(profile.width / 2, 2):
        advice = "Check the scaling and the order of the data, and where it comes from."
    return Finding(
        step=profile.step,
        since=since.step,
        layer="",
        label=since.label,
        summary=f"{opening} {since}, {'; '.join(told)}.{_AGAINST.get(changes[0].against, '')}",
        advice=advice,
        measure=first.measure,
        observed=first.observed,
        expected=first.expected,
        features=[
            Feature(each.column, _name(profile, each), own.measure, *map(_finite, own[3:]))
            for each, own in zip(named, accounts, strict=True)
        ],
        plot=Plot("input", "mean"),
    )


def of_column(change: Change) -> Account:
    now, usual = (each[np.isfinite(each)] for each in (change.points, change.usual))
    missing = 1 - len(now) / len(change.points), 1 - len(usual) / len(change.usual)
    if (
        change.kind == MISSING
        or abs(missing[0] - missing[1]) > _NOTABLE_SHARE
        or not len(now) * len(usual)
    ):
        advice = "Check the join or the source that fills it."
        return Account(f"is missing in {_shares(*missing)}", advice, "share missing", *missing)
    value, share, before = commonest_gain(now, usual)
    if share > _FROZEN_SHARE > before:
        said = f"is frozen at {_exact(value)}, where it {_range(usual)}"
        return Account(
            said,
            "Check for a default, or a source that has stopped.",
            f"share that is {_exact(value)}",
            share,
            before,
        )
    others = now[now != value], usual[usual != value]
    is_alone = all(map(len, others)) and profiles.distance(*others) < _ALIKE
    if not (is_alone and before < _NEW_SHARE) and (factor := _factor(now, usual)) is not None:
        sizes = float(np.abs(now).mean()), float(np.abs(usual).mean())
        said = f"is {times(factor)}: it {_range(now, 'ranges')}, and {_range(usual)}"
        return Account(said, "Check its unit and its scaling.", "mean magnitude", *sizes)
    categories = np.unique(usual)
    are_codes = len(categories) <= min(_MOST_CATEGORIES, len(usual) // 8)
    evidence = (f"share that is {_exact(value)}", share, before)
    said = f"is {_exact(value)} in {_shares(share, before)}"
    is_near = abs(value - np.median(usual)) <= 10 * max(np.ptp(usual), 1)
    is_whole = value.is_integer() or before > 0
    if share - before > _NOTABLE_SHARE and are_codes and is_near and is_whole:
        if before < _NEW_SHARE:
            advice = "Check for a category that the model has not learnt, or a code for unknown."
            return Account(f"has a new category: it {said}", advice, *evidence)
        advice = "Check whether its categories have been renumbered."
        return Account(f"has another mix of categories: it {said}", advice, *evidence)
    if share - before > max(_NOTABLE_SHARE, profiles.distance(now, usual) / 2):
        return Account(
            said, "Check for a sentinel or a default in place of missing values.", *evidence
        )
    middles = float(np.median(now)), float(np.median(usual))
    advice = "Check how it is computed, and where the rows come from."
    if abs(np.mean(usual < middles[0]) - np.mean(usual < middles[1])) > _ALIKE:
        return Account(f"has moved: its median is {_pair(*middles)}", advice, "median", *middles)
    side = {BELOW: "below ", ABOVE: "above ", EQUAL: ""}[change.kind] + _exact(change.value)
    shares = change.share, change.usual_share
    return Account(f"is {side} in {_shares(*shares)}", advice, f"share that is {side}", *shares)


def commonest_gain(now: Array, usual: Array) -> tuple[float, float, float]:
    """The value whose share has grown most, with that share and the usual one."""
    values, counts = np.unique(now, return_counts=True)
    before = (usual.searchsorted(values, "right") - usual.searchsorted(values)) / len(usual)
    at = int((counts / len(now) - before).argmax())
    return float(values[at]), float(counts[at] / len(now)), float(before[at])


def _account(change: Change, changes: list[Change], titles: list[str]) -> Account:
    for other, other_title in zip(changes, titles, strict=True):
        pairs = (change.points, other.usual), (other.points, change.usual)
        if other is not change and all(profiles.distance(*each) < _ALIKE for each in pairs):
            middles = [
                float(profiles.quantiles(x, [0.5])[0]) for x in (change.points, change.usual)
            ]
            said = f"seems swapped with {other_title}: its median is {_pair(*middles)}"
            return Account(said, "Check the order of the columns.", "median", *middles)
    return of_column(change)


def _factor(now: Array, usual: Array) -> float | None:
    """By which all of it has been multiplied, if that is what has happened."""
    sizes = [np.abs(each[each != 0]) for each in (now, usual)]
    if not len(sizes[0]) * len(sizes[1]):
        return None
    factor = float(np.median(sizes[0]) / np.median(sizes[1]))
    if 1 / _LEAST_FACTOR < factor < _LEAST_FACTOR or sizes[0].max() == sizes[1].max():
        return None
    # Rounding would part a category from itself.
    slack = 1e-3 * np.ptp(usual)
    points = np.linspace(0.05, 0.95, 19)
    scaled = profiles.quantiles(now, points) / factor
    lowest, highest = (
        profiles.quantiles(usual, (points + x).clip(0, 1)) for x in (-_ALIKE, _ALIKE)
    )
    return factor if ((scaled >= lowest - slack) & (scaled <= highest + slack)).all() else None


def _name(profile: Profile, change: Change) -> str | None:
    return None if profile.names is None else profile.names[change.column]


def _shares(now: float, usual: float) -> str:
    return f"{now:.0%} of the rows, against {usual:.0%}"


def _pair(now: float, usual: float) -> str:
    """With enough digits to tell them apart."""
    short = number(now), number(usual)
    return ", against ".join(short if short[0] != short[1] else (_exact(now), _exact(usual)))


def _range(ordered: Array, verb: str = "ranged") -> str:
    low, high = profiles.quantiles(ordered, (0.01, 0.99)).tolist()
    return f"{verb} from {number(low)} to {number(high)}"


def _exact(value: float) -> str:
    return f"{value + 0.0:.6g}"


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
