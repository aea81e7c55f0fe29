"""The configuration file: rules, destinations, storage and limits. Changes apply at once."""

import logging
import re
import threading
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator

from layerwatch_server._access import ALL_PROJECTS
from layerwatch_server._alerting import policy
from layerwatch_server._alerting.policy import Policy
from layerwatch_server._alerting.rule import Rule
from layerwatch_server._alerting.rule_registry import MOST_RULES
from layerwatch_server._alerting.user_input import UserInput, explain, explain_toml
from layerwatch_server._delivery.dispatcher import NOTIFIERS
from layerwatch_server._delivery.notifier import Destination, Notifier
from layerwatch_server._errors import StartupError
from layerwatch_server._services import Services
from layerwatch_server._settings import Limits, ServerSettings, Storage

logger = logging.getLogger("layerwatch_server")

_LARGEST_BYTES = 1 << 20
_POLL_SECONDS = 0.5


class _Project(UserInput):
    """The section of the configuration file for one project."""

    detectors: dict[str, dict[str, Any]] = Field(default={})
    storage: Storage = Storage()


class _File(_Project):
    """The whole configuration file, whose top level also holds the settings for all projects."""

    public_url: str | None = None
    limits: Limits = Limits()
    projects: dict[str, _Project] = Field(default={})
    rules: list[Rule] = Field(default=[], max_length=MOST_RULES)
    destinations: list[Destination] = Field(default=[], max_length=100)

    @field_validator("public_url")
    @classmethod
    def _is_address(cls, url: str) -> str:
        if not re.fullmatch(r"https?://[^\s|<>]+", url):
            raise ValueError("must be an address such as https://layerwatch.example.org")
        return url


class _ConfigError(Exception):
    """Why the configuration file is refused, in one line."""


@contextmanager
def following(path: Path | None, services: Services) -> Iterator[None]:
    """A wrong file stops the server from starting. Later, what is in force stays so."""
    stopping, health, dispatcher = threading.Event(), services.health, services.dispatcher

    def apply(content: bytes) -> None:
        rules, notifiers, settings = _parse(content)
        services.rule_registry.use_file(rules)
        dispatcher.use(notifiers, settings.public_url or services.url)
        vars(services.settings).update(vars(settings))

    def follow(path: Path, applied: bytes) -> None:
        seen = applied
        while not stopping.wait(_POLL_SECONDS):
            try:
                # An editor may empty the file before it writes, so it must hold still first.
                seen, earlier = _read(path), seen
                if seen == earlier != applied:
                    apply(seen)
                    applied = seen
                    logger.info("applied %s", path)
                if seen == applied:
                    health.config_error = None
            except Exception as error:
                if str(error) != health.config_error:
                    logger.error("%s is refused, and the rules in force stay: %r", path, str(error))
                health.config_error = str(error)

    if path is not None:
        try:
            apply(content := _read(path))
        except _ConfigError as error:
            raise StartupError(f"{path}: {error}") from None
        threading.Thread(target=follow, args=(path, content), name="config", daemon=True).start()
    try:
        yield
    finally:
        stopping.set()
        dispatcher.use([], services.url)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise _ConfigError(f"it cannot be read: {error.strerror}") from None
    if len(content) > _LARGEST_BYTES:
        raise _ConfigError("it is over 1 MiB")
    return content


def _parse(content: bytes) -> tuple[Policy, list[Notifier], ServerSettings]:
    try:
        file = _File.model_validate(given := tomllib.loads(text := content.decode("utf-8-sig")))
        projects = {ALL_PROJECTS: file, **file.projects}
        tunings = {
            (project, name): tuning
            for project, own in projects.items()
            for name, tuning in (policy.checked(*each) for each in own.detectors.items())
        }
        rules = Policy(policy.keyed(file.rules), tunings)
    except UnicodeDecodeError:
        raise _ConfigError("it is not UTF-8 text: save it in that encoding") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise _ConfigError(f"it is not TOML: {explain_toml(error, text)}") from None
    except ValidationError as error:
        raise _ConfigError(explain(error.errors(), given=given)) from None
    except policy.PolicyError as error:
        raise _ConfigError(str(error)) from None
    if len({each.name for each in file.destinations}) < len(file.destinations):
        raise _ConfigError("`name`: two destinations have the same")
    public_url = file.public_url and file.public_url.rstrip("/")
    storages = {name: project.storage for name, project in file.projects.items()}
    settings = ServerSettings(public_url, file.limits, file.storage, storages)
    return rules, list(map(_notifier, file.destinations)), settings


def _notifier(destination: Destination) -> Notifier:
    try:
        if destination.type not in NOTIFIERS:
            raise ValueError(f"`type` must be one of {', '.join(NOTIFIERS)}; apprise sends email")
        return NOTIFIERS[destination.type](destination)
    except ValueError as error:
        raise _ConfigError(f"destination {destination.name!r}: {error}") from None
