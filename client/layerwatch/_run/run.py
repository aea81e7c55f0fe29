"""`Run`: what `watch` returns."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import Token
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from layerwatch._base import arguments, places
from layerwatch._base.notices import Notices
from layerwatch._local.readers import Readers
from layerwatch._run import lifecycle
from layerwatch._run.alerts import Inbox
from layerwatch._run.capture import Capture
from layerwatch._run.notebook import View
from layerwatch._run.run_id import RunId
from layerwatch._steps.by_time import StepsByTime
from layerwatch._steps.labels import Labels, current_labels
from layerwatch._torch.compiler import outside_graphs
from layerwatch._transport.sender import Flush, Sender
from layerwatch_proto.messages import End

if TYPE_CHECKING:
    from pandas import DataFrame

_CLOSE_SECONDS, _SHOW_SECONDS = 10.0, 3.0
_CATCH_UP_SECONDS = 60.0
_FINISHED = End("finished")


class Run:
    """One watched training or service. Made by `layerwatch.watch`, never directly."""

    def __init__(
        self,
        run_id: RunId,
        name: str,
        rank: int,
        capture: Capture,
        sender: Sender,
        inbox: Inbox,
        readers: Readers,
        notices: Notices,
    ) -> None:
        self._id = run_id
        self._pid = os.getpid()
        self._name = name
        self._rank = rank
        self._capture = capture
        self._sender = sender
        self._inbox = inbox
        self._readers = readers
        self._notices = notices
        # A run that has ended has no hooks. Until it is closed, it still takes metrics.
        self._has_ended = self._is_closed = self._is_stored = False
        # Whether a trainer's callback will say when training has reached its end.
        self._awaits_trainer = False
        lifecycle.register(self)

    @property
    def id(self) -> str:
        """If the id that was asked for is taken, the one that the server has given instead."""
        return self._id.settled()

    @property
    def name(self) -> str:
        return self._name

    @property
    def step(self) -> int:
        """The step under way or, between steps, the one just taken."""
        return self._capture.steps.step

    @property
    def should_stop(self) -> bool:
        """Whether an alert of the severity `stop_on` or worse has reached this process."""
        return self._inbox.should_stop

    @property
    def saved_steps(self) -> dict[int, Path]:
        """The files that `replay_folder` has received so far, by their steps."""
        kept = self._capture.flight.kept
        return {} if kept is None else dict(kept.saved)

    @outside_graphs
    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record numbers or tensors at the current step. A tensor is not waited for.

        A value that is not numeric is refused by name, in a warning, and the others are kept.
        """
        if self._is_closed or (self._has_ended and self._pid != os.getpid()):
            self._notices.warn("closed", f"run {self.id} is closed, so `log` records nothing")
            return
        if values is None:
            self._capture.log(named)
        elif isinstance(values, Mapping):
            self._capture.log(values, named)
        else:
            reason = f"it takes a dict or keywords, not a {type(values).__name__}"
            self._capture.refuse_metric("", reason)
            self._capture.log(named)
        if self._has_ended:
            self._sender.ask(Flush(self._capture.seal()))

    @outside_graphs
    def set_step(self, step: int) -> None:
        """Say which step follows. From now on, only this call changes the step.

        An earlier step begins a new attempt, which hides the records from that step on.
        """
        step = arguments.whole_number("step", step, 0)
        if self._has_ended:
            self._capture.steps.set_step(step)
        elif self._capture.set_step(step):
            self._inbox.should_stop = False

    @contextmanager
    def label(self, text: object, /) -> Iterator[None]:
        """Label the calls made inside the block, so that alerts can name them.

        In serving, that is a request's id, for example. In training, a list, tuple, array or tensor
        gives one label for each row of the step or the micro-batch.
        """
        token = self._set_labels(text)
        try:
            yield
        finally:
            self._reset_labels(token)

    @outside_graphs
    def scores(self) -> list[float] | None:
        """In serving, how unfamiliar each row of this thread's or task's latest call is.

        0 is typical, and 95% of the usual rows lie under 0.5. None until 256 rows have been seen.
        It waits for the device.
        """
        if (answers := self._capture.answers) is None:
            raise RuntimeError('only a run with mode="serve" scores its calls')
        if answers.is_behind():
            self._catch_up()
        return answers.latest_scores()

    def score(self) -> float | None:
        """The highest of `scores`."""
        return max(self.scores() or (), default=None)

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
        if self._sender.dashboard is None:
            raise RuntimeError("the run has no server to show it: use `summary` or `dataframe`")
        # Until the server has heard of the run, it has not said where its dashboard is.
        self.flush(_SHOW_SECONDS)
        view = View(url or self._sender.dashboard, self.id, height, self._sender.owner_token)
        view._ipython_display_()
        return view

    def flush(self, timeout: float | None = 30.0) -> bool:
        """Wait for the server to store everything so far, and say whether it did in time."""
        if self._is_closed:
            return self._is_stored
        deadline = None if timeout is None else time.monotonic() + timeout
        is_stored = self._sender.wait(self._sender.ask(Flush(self._capture.seal())), timeout)
        self._readers.wait(deadline)
        self._inbox.wait_for_callbacks(deadline)
        self._capture.save_alerted_steps(is_last=False)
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
        return f"<layerwatch.Run {self._name!r} id={self.id!r} step={self.step}>"

    def __deepcopy__(self, memo: object) -> Self:
        """A model or trainer that holds its run can still be copied."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """And pickled: the run loads as None, which needs no layerwatch."""
        return type(None), ()

    @outside_graphs
    def _set_labels(self, given: object) -> Token[Labels | None]:
        if given is None:
            return current_labels.set(None)
        is_serving = isinstance(self._capture.steps, StepsByTime)
        return current_labels.set(Labels(str(given)) if is_serving else Labels.of_rows(given))

    @outside_graphs
    def _reset_labels(self, token: Token[Labels | None]) -> None:
        current_labels.reset(token)

    def _close(
        self,
        error: BaseException | None,
        timeout: float = _CLOSE_SECONDS,
        otherwise: End = _FINISHED,
    ) -> None:
        deadline = time.monotonic() + timeout
        self._capture.unhook()
        try:
            self._begin_closing(lifecycle.ending(error, otherwise))(deadline)
        finally:
            lifecycle.unregister(self, by_the_program=True)

    def _finish(self, end: End | None = None, timeout: float = _CLOSE_SECONDS) -> None:
        """End the run, and keep it open for metrics, such as those of a test after training."""
        if self._has_ended:
            return
        deadline = time.monotonic() + timeout
        self._capture.unhook()
        try:
            flush = self._ask_to_end(end or lifecycle.ending(None, _FINISHED))
            if timeout and not self._sender.wait_for_end(flush, deadline):
                self._sender.say_what_is_left()
            if timeout:
                self._readers.wait(deadline)
                self._inbox.wait_for_callbacks(deadline)
            self._readers.trackers.close(deadline if timeout else None)
            self._capture.save_alerted_steps(is_last=True)
            self._capture.buffers.release_devices()
        finally:
            lifecycle.unregister(self, by_the_program=end is None)

    def _close_as_replaced(self) -> None:
        self._close(None, otherwise=self._usual_end())

    def _finish_as_abandoned(self) -> None:
        self._finish(self._usual_end(), timeout=0)

    def _usual_end(self) -> End:
        """How it ends if the program never says."""
        return (
            End("failed", "the trainer stopped before its end")
            if self._awaits_trainer
            else _FINISHED
        )

    def _begin_closing(self, end: End) -> Callable[[float], None]:
        """The result waits until a deadline, so that several runs can share one."""
        was_closed, self._is_closed = self._is_closed, True
        return (lambda _: None) if was_closed else partial(self._wait_closed, self._ask_to_end(end))

    def _ask_to_end(self, end: End) -> Flush:
        had_ended, self._has_ended = self._has_ended, True
        self._id.release()
        self._readers.trackers.look_for_runs()
        mark = self._capture.seal()
        ending = None if had_ended else (end, self._capture.steps.last_step)
        return self._sender.ask(Flush(mark, ending=ending))

    def _wait_closed(self, flush: Flush, deadline: float) -> None:
        try:
            self._is_stored = self._sender.wait_for_end(flush, deadline)
        finally:
            self._sender.stop()
        if not self._is_stored:
            self._sender.say_what_is_left()
        self._capture.save_alerted_steps(is_last=True)
        self._capture.buffers.discard()
        self._capture.buffers.release_devices()
        self._readers.close(deadline)
        self._inbox.wait_for_callbacks(deadline)
        self._readers.trackers.close(deadline)

    def _catch_up(self) -> None:
        if self._is_closed:
            return
        flush = self._sender.ask(Flush(self._capture.seal(), needs_server=False))
        if not self._sender.wait(flush, _CATCH_UP_SECONDS):
            self._notices.warn(
                "behind", "a data frame or a score lacks records that a device has yet to send"
            )

    def _after_fork(self) -> None:
        """The socket and the thread are the parent's."""
        self._has_ended = self._is_closed = True
        self._id.release()
        self._capture.after_fork()
