"""`layerwatch diff`."""

import json

from layerwatch._cli import output
from layerwatch._query.client import Client
from layerwatch._query.http import Json

_MOST_NAMED = 8


def diff(client: Client, a: Json, b: Json, is_json: bool, **options: object) -> None:
    with output.waiting("Comparing"):
        found = client.diff(a["id"], b["id"], **options)
    if is_json:
        output.print_json(found)
        return
    key = "id" if a["name"] == b["name"] else "name"
    names = {"a": a[key], "b": b[key]}
    if found["config"]:
        rows = (
            [each["key"], *(_setting(each, side) for side in names)] for each in found["config"]
        )
        output.print_table(["config", *names.values()], rows)
    else:
        output.say("Their configs are the same.")
    output.say()
    for side, name in names.items():
        if layers := found[f"layers_only_in_{side}"]:
            named = ", ".join(layer or "(model)" for layer in layers[:_MOST_NAMED])
            more = " and more" if layers[_MOST_NAMED:] else ""
            output.say(f"Only {name} has {named}{more}.")
    _print_parting(found, names)


def _setting(difference: Json, side: str) -> str:
    is_set = difference["only_in"] in (None, side)
    return json.dumps(difference[side], ensure_ascii=False) if is_set else "(not set)"


def _print_parting(found: Json, names: dict[str, str]) -> None:
    if (first := found["first_difference"]) is None:
        agreement = f"They agree in all {found['compared']} records that both have."
        output.say(agreement if found["compared"] else "They have no record in common.")
        return
    _print_place("They first part at ", first, names)
    if found["last_agreed_step"] is not None:
        output.say(f"They agree up to step {found['last_agreed_step']}.")
    elif found["first_departure"] is None:
        output.say("They never agreed exactly, as with different seeds, but keep the same levels.")
    else:
        _print_place("Their levels part at ", found["first_departure"], names)


def _print_place(opening: str, first: Json, names: dict[str, str]) -> None:
    where = output.series_name(first["layer"], first["kind"], first["tensor"])
    values = ", ".join(f"{output.number(first[side], 6)} in {name}" for side, name in names.items())
    output.say(
        opening,
        output.styled(f"step {first['step']}, in {where}", "bold"),
        f" ({first['kind']} {first['field']}): {values}.",
    )
