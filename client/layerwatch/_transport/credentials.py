"""Chooses how to shake hands with a server, which may be the user's own private one."""

from layerwatch._base import places
from layerwatch_proto import loopback, owner_token


class Credentials:
    """The tokens to try on one ingest address, in turn. None stands for no encryption.

    CURVE tells nothing to a server that the token is not for, so trying one costs no secret.
    """

    def __init__(self, address: str, given: str | None) -> None:
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        self._host, self._port = host, int(port)
        self._given = given
        self._may_be_own = loopback.is_loopback(host) and not places.is_chosen_token(given)
        # The owner's token that a server here has answered to.
        self._proven: str | None = None
        self._failed: set[str | None] = set()
        self.token = self._untried()[0]

    @property
    def is_given(self) -> bool:
        return self.token == self._given

    @property
    def has_left_private(self) -> bool:
        """Whether it goes unencrypted to where the user's private server was."""
        return self.token is None and self._proven is not None

    def note_success(self) -> None:
        self._failed.clear()
        if not self.is_given:
            self._proven = self.token

    def advance(self) -> bool:
        """After a failure, take the next. False if all have failed, and it begins again."""
        self._failed.add(self.token)
        if untried := self._untried():
            self.token = untried[0]
        else:
            self.begin_again()
        return bool(untried)

    def begin_again(self) -> None:
        self._failed.clear()
        self.token = self._untried()[0]

    def _untried(self) -> list[str | None]:
        # The file is read each time, since a user's first server may start after the job.
        own: list[str | None] = [*owner_token.find_all()] if self._may_be_own else []
        own += [self._proven] if self._proven else []
        if self._given is not None:
            choices = [self._given, *own]
        # The user may restart their server with `--no-auth`. Another's must not get the run.
        elif self._proven is None or loopback.is_own_listener(self._host, self._port):
            choices = [*own, None]
        else:
            choices = own
        return [each for each in choices if each not in self._failed]
