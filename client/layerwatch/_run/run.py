"""`Run`: what `watch` returns."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import torch

from layerwatch._base import arguments, places
from layerwatch._base.notices import Notices, one_line
from layerwatch._base.stopwatch import now
from layerwatch._hooks.capture import Capture
from layerwatch._hooks.timeline_of_windows import current_label
from layerwatch._local.readers import Readers
from layerwatch._recording import metrics
from layerwatch._recording.journal import Journal
from layerwatch._recording.recorder import Recorder
from layerwatch._run import lifecycle
from layerwatch._run.alerts import Inbox
from layerwatch._run.identity import Identity
from layerwatch._run.notebook import View
from layerwatch._transport.sender import Sender
from layerwatch._transport.serverless import Serverless
from layerwatch_proto.messages import End

if TYPE_CHECKING:
    from pandas import DataFrame

_CLOSE_SECONDS, _SHOW_SECONDS = 10.0, 3.0
_CATCH_UP_SECONDS = 60.0
_Function = TypeVar("_Function")


def _outside_graphs(function: _Function) -> _Function:
    return cast(_Function, torch.compiler.disable(function))


class Run:
    """One watched training or service. Made by `layerwatch.watch`, never directly."""

    def __init__(
        self,
        identity: Identity,
        capture: Capture,
        recorder: Recorder,
        journal: Journal,
        sender: Sender | Serverless,
        inbox: Inbox,
        readers: Readers,
        notices: Notices,
    ) -> None:
        self._id = identity.id
        self._name = identity.name
        self._capture = capture
        self._timeline = capture.timeline
        self._recorder = recorder
        self._journal = journal
        self._sender = sender
        self._has_server = isinstance(sender, Sender)
        self._inbox = inbox
        self._readers = readers
        self._notices = notices
        self._is_open = True
        self._is_stored = False
        lifecycle.register(self)

    @property
    def id(self) -> str:
        return self._id

    @property
    def name(self) -> str:
        return self._name

    @property
    def step(self) -> int:
        """The step under way or, between steps, the one just taken."""
        return self._timeline.step

    @property
    def should_stop(self) -> bool:
        """Whether an alert of the severity `stop_on` or worse has reached this process."""
        return self._inbox.should_stop

    @_outside_graphs
    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record numbers or tensors at the current step. A tensor is not waited for.

        A value that is not numeric is refused by name, in a warning, and the others are kept.
        """
        if not self._is_open:
            self._notices.warn("closed", f"run {self._id} is closed, so `log` records nothing")
            return
        if values is not None and not isinstance(values, Mapping):
            self._refuse("", f"it takes a dict or keywords, not a {type(values).__name__}")
            values = None
        started = now()
        try:
            moment = self._timeline.metric_moment()
            for group in (named,) if values is None else (values, named):
                for name, value in metrics.named(group, self._refuse):
                    self._recorder.metric(name, value, moment)
            self._recorder.pause()
        except Exception as error:
            self._notices.internal_error(error)
            self._journal.skip("internal error", "", "metric", "")
        self._timeline.stopwatch.seconds += now() - started

    def set_step(self, step: int) -> None:
        """Say which step follows. From now on, only this call changes the step."""
        self._timeline.set_step(arguments.whole_number("step", step, 0))

    @contextmanager
    def label(self, text: object, /) -> Iterator[None]:
        """In serving, label the calls made inside the block, with a request id for example."""
        token = current_label.set(None if text is None else str(text))
        try:
            yield
        finally:
            current_label.reset(token)

    def dataframe(self, layer: str | None = None, kind: str | None = None) -> "DataFrame":
        """This process's records of a uniform sample of at most `kept_steps` steps, one a row.

        `layer` is a name or a glob. It needs no server, and works after `close` too.
        """
        self._catch_up()
        return self._readers.frames.records(layer, kind)

    def summary(self, layer: str | None = None, kind: str | None = None) -> "DataFrame":
        """A row for each series, with its averages, extremes and counts over all steps so far."""
        self._catch_up()
        return self._readers.frames.summary(layer, kind)

    def show(self, url: str | None = None, height: int = 720) -> View:
        """Display the run's dashboard in this notebook cell. Elsewhere, print what it returns.

        `url` is the server's, as the browser reaches it. It defaults to `LAYERWATCH_URL`, and then
        to what the server says.
        """
        height, url = arguments.whole_number("height", height, 1), places.url(url)
        sender = self._sender
        if not isinstance(sender, Sender) or sender.dashboard is None:
            raise RuntimeError("the run has no server to show it: use `summary` or `dataframe`")
        # Until the server has heard of the run, it has not said where its dashboard is.
        self.flush(_SHOW_SECONDS)
        view = View(url or sender.dashboard, self._id, height)
        view._ipython_display_()
        return view

    def flush(self, timeout: float | None = 30.0) -> bool:
        """Wait for the server to store everything so far, and say whether it did in time."""
        if not self._is_open:
            return self._is_stored
        deadline = None if timeout is None else time.monotonic() + timeout
        is_stored = self._sender.flush(self._seal(), timeout)
        self._readers.wait(deadline)
        self._inbox.wait_for_callbacks(deadline)
        return is_stored

    def close(self, timeout: float = _CLOSE_SECONDS) -> None:
        """Remove the hooks, and wait at most `timeout` seconds for the server to store the rest."""
        self._close(None, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)

    def __repr__(self) -> str:
        return f"<layerwatch.Run {self._name!r} id={self._id!r} step={self.step}>"

    def __deepcopy__(self, memo: object) -> Self:
        """A model or trainer that holds its run can still be copied."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """And pickled: the run loads as None, which needs no layerwatch."""
        return type(None), ()

    def _close(self, error: BaseException | None, timeout: float = _CLOSE_SECONDS) -> None:
        self._capture.unhook()
        try:
            self._end(lifecycle.ending(error), timeout)
        finally:
            lifecycle.unregister(self)

    def _end(self, end: End, timeout: float = _CLOSE_SECONDS) -> None:
        was_open, self._is_open = self._is_open, False
        if was_open:
            sender, step = self._sender, self._timeline.last_step
            deadline = time.monotonic() + timeout
            self._is_stored = sender.close(self._seal(), end, step, timeout)
            self._readers.close(deadline)
            self._inbox.wait_for_callbacks(deadline)
            for observer in self._capture.schedule.observers:
                observer.closed()

    def _catch_up(self) -> None:
        if self._is_open and not self._sender.catch_up(self._seal(), _CATCH_UP_SECONDS):
            self._notices.warn("behind", "a data frame lacks records that a device has yet to send")

    def _seal(self) -> int:
        try:
            self._timeline.settle()
            return self._journal.seal()
        except Exception as error:
            self._notices.internal_error(error)
            return self._journal.sealed

    def _abandon(self) -> None:
        """In a fork, the socket and the thread are the parent's."""
        self._is_open = False
        self._journal.lock = threading.RLock()
        self._capture.parking.abandon()
        self._capture.unhook()

    def _is_recording_here(self) -> bool:
        return bool(self._journal.lock._is_owned())  # type: ignore[attr-defined]

    def _refuse(self, name: str, reason: str) -> None:
        self._notices.warn(f"log {name}", one_line(f"`log` refuses {name!r}: {reason}"))
        self._journal.skip("not a number", "", "metric", name)
