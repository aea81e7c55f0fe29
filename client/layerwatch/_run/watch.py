"""`watch`: checks its arguments, and puts capture, recording and transport together."""

import itertools
import os
import secrets
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import nn
from torch.optim import Optimizer

from layerwatch._base import arguments, places
from layerwatch._base.notices import Notices, Refuse, one_line
from layerwatch._base.stopwatch import Stopwatch
from layerwatch._base.text import as_name
from layerwatch._checks.check import Check
from layerwatch._checks.statistic import Statistic
from layerwatch._flight.flight import FlightOptions
from layerwatch._hooks.boundaries import BoundaryChoice
from layerwatch._hooks.granularity import Granularity, OutputNames
from layerwatch._hooks.layers import Layer, LayerTree, members_of
from layerwatch._hooks.optimizers import Optimizers, checked_scaler
from layerwatch._hooks.selection import Matcher, Patterns, Selection
from layerwatch._local.listeners import Listener
from layerwatch._local.readers import Readers
from layerwatch._local.tensorboard import TensorBoardWriter
from layerwatch._run import lifecycle
from layerwatch._run.alerts import Alert, Inbox
from layerwatch._run.capture import Capture, CaptureOptions
from layerwatch._run.config import config_json
from layerwatch._run.identity import environment, identify, own_numbers, process, user
from layerwatch._run.run import Run
from layerwatch._run.run_id import RunId
from layerwatch._signals.table_forms import FeatureNames, TableForms
from layerwatch._trackers.choice import chosen_trackers
from layerwatch._trackers.trackers import Trackers
from layerwatch._transport import local_server
from layerwatch._transport.sender import Sender
from layerwatch._transport.stream import Destination, start_time
from layerwatch_proto.messages import Hello, Match, Mode, Severity, Welcome
from layerwatch_proto.trials import trial_key

_runs_by_root: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()
_watches = itertools.count()


class Beside(dict[str, nn.Module]):
    """A model whose run neither closes another run of it, nor is closed by one."""


def watch(
    model: nn.Module | Mapping[str, nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    name: str | None = None,
    project: str = "default",
    id: str | None = None,
    start_step: int = 0,
    server: str | Literal[False] | None = None,
    token: str | None = None,
    mode: Mode = "train",
    every: int = 10,
    inputs_every: int = 1,
    layers: Patterns | None = None,
    exclude: Patterns | None = None,
    kinds: str | Iterable[str] | None = None,
    scaler: torch.amp.GradScaler | None = None,
    config: object = None,
    tags: str | Iterable[str] = (),
    histograms_every: int | None = None,
    window: float = 10.0,
    queue_bytes: int = 64 << 20,
    baseline: str | None = None,
    on_alert: Callable[[Alert], object] | Iterable[Callable[[Alert], object]] = (),
    stop_on: Severity = "critical",
    dense_steps: int = 50,
    kinds_every: Mapping[str, int] | None = None,
    units: Patterns | None = None,
    output_names: OutputNames | None = None,
    checks: Check | Iterable[Check] = (),
    statistics: Statistic | Callable[..., Any] | Iterable[Statistic | Callable[..., Any]] = (),
    listeners: Listener | Iterable[Listener] = (),
    tensorboard: str | os.PathLike[str] | None = None,
    kept_steps: int = 1000,
    spool_bytes: int = 1 << 30,
    boundaries: Patterns | bool = True,
    label_column: str | int | None = None,
    skip_bad_steps: bool = False,
    replay_folder: str | os.PathLike[str] | None = None,
    replay_bytes: int = 256 << 20,
    feature_names: FeatureNames | None = None,
    feature_layer: str | nn.Module | None = None,
    tracker: object = None,
    every_replica: bool = False,
) -> Run:
    """Record a model's per-layer statistics, and stream them to a layerwatch server.

    Args:
        model: A module, or a dict of modules whose keys prefix the layer names. It may be wrapped,
            as by DDP, FSDP or DeepSpeed.
        optimizer: One optimizer or a list. A step ends when the last one steps. Without any,
            every call of the model is a step.
        name: A label for the run.
        project: The group to which the run belongs.
        id: A known id continues that run, as a new attempt. Defaults to `LAYERWATCH_RUN_ID`,
            under which each name and config has a run of its own, and then to a random one.
        start_step: The first step's number.
        server: `"tcp://host:port"`, `"local"` to start or reuse a server for this user,
            `"offline"` to write only to the spool, or `False` for none. Defaults to
            `LAYERWATCH_SERVER`, then `tcp://127.0.0.1:7767`.
        token: For a server that authenticates. Defaults to `LAYERWATCH_TOKEN`.
        mode: `"serve"` records only the model's inputs and outputs, in windows of time.
        every: Layers are sampled at one step in this many: where steps rise by one, at those
            where `step % every == 0`.
        inputs_every: The same for the model's own inputs.
        layers: Names, globs, module classes or a function of `(name, module)`. They replace the
            default selection, but the model's inputs stay.
        exclude: The same forms, for layers to leave out.
        kinds: The kinds of record to keep, for every selected layer.
        scaler: The `GradScaler`, if the loss is scaled. A new one is also found without this.
        config: A dict, dataclass or namespace of settings to store with the run. Secrets in it
            are masked.
        tags: Words to store with the run.
        histograms_every: Sampled steps that are multiples of this get histograms. Defaults to
            `10 * every`, and 0 turns them off.
        window: In serving, the seconds that one step covers.
        queue_bytes: The most that waits in memory for the server, if the spool cannot take it.
        baseline: The id of a run in the same project, whose inputs show what is normal. By
            default, this run's own first calls do.
        on_alert: A function or a list of them, called with each alert that fires or gets graver,
            on a thread of their own.
        stop_on: The least severity that sets `run.should_stop`.
        dense_steps: How many steps in a row are sampled after a warning or worse.
        kinds_every: Intervals that replace `every` for some kinds, as in `{"param": 100}`.
        units: Modules to treat as leaves, in the same forms as `layers`.
        output_names: Names for layers' outputs, as in `{"lstm": ["sequence", "state"]}`.
        checks: What the functions of `layerwatch.checks` make.
        statistics: `layerwatch.Statistic`s, or bare functions of each layer's output.
        listeners: Functions that get each step's records as a list of dicts, on a thread of
            their own.
        tensorboard: A folder, in which to write scalars and histograms for TensorBoard.
        kept_steps: The most steps that `run.dataframe()` holds.
        spool_bytes: The most that waits on disk for the server, or 0 for no spool. Past it,
            records are dropped and counted.
        boundaries: The layers whose outputs and gradients are measured at every step, in the same
            forms as `layers`. By default they are found, and False turns that off.
        label_column: The input of the model, or under a callback the column of the batch, that
            holds each row's id. It labels the rows that alerts name, and is not recorded.
        skip_bad_steps: Leave the model and the optimizer as they were before a step whose
            gradients are not finite or spike. Every rank must ask for it.
        replay_folder: Where to save a bad step's inputs, random states and weights, for
            `layerwatch.replay`.
        replay_bytes: The most memory for the latest steps' inputs, with `replay_folder`.
        feature_names: Names for the columns or channels of an input, or a dict of such lists by
            the inputs' names.
        feature_layer: In serving, the layer by whose output each request is scored. By default,
            that is the input of the model's head.
        every_replica: Record all weights, gradients and updates on each rank of DDP or HSDP. By
            default only the first replica does, and the others probe their weights for drift.
        tracker: `"wandb"` or `"mlflow"` sends this run's link, its warnings and a summary of its
            layers to the active run there. It also takes such a run, or a list.

    Raises:
        TypeError, ValueError: For a wrong argument. Nothing is hooked then.
    """
    notices, stopwatch = Notices(), Stopwatch()
    tree = LayerTree(model)
    optimizers = Optimizers(optimizer, tree, list(members_of(model).values()) * (mode == "train"))
    if mode not in get_args(Mode):
        raise ValueError(f'`mode` must be "train" or "serve", not {mode!r}')
    if mode == "serve":
        if optimizers.members or layers is not None or kinds is not None or kinds_every:
            raise ValueError(
                'mode="serve" takes no `optimizer`, `layers`, `kinds` or `kinds_every`'
            )
        layers, kinds = [root.name for root in tree.roots], ("input", "output")
    every, window = arguments.whole_number("every", every, 1), arguments.seconds("window", window)
    histograms_every = 10 * every if histograms_every is None else histograms_every
    choice = None
    if boundaries is not False and mode == "train":
        choice = BoundaryChoice(tree.layers, None if boundaries is True else boundaries, exclude)
    flight = FlightOptions(
        choice,
        arguments.flag("skip_bad_steps", skip_bad_steps),
        arguments.folder("replay_folder", replay_folder),
        arguments.whole_number("replay_bytes", replay_bytes, 1),
    )
    if flight.skips_bad_steps and not optimizers.members:
        raise ValueError("`skip_bad_steps` needs the `optimizer`")
    if optimizers.masters and (flight.skips_bad_steps or flight.replay_folder):
        raise ValueError(
            "`skip_bad_steps` and `replay_folder` need all gradients at once, which DeepSpeed does "
            "not show. It skips a non-finite update by itself."
        )
    if flight.replay_folder is not None and mode == "serve":
        raise ValueError('mode="serve" takes no `replay_folder`')
    for root in tree.roots:
        root.label_column = arguments.column("label_column", label_column)
    if feature_layer is not None and mode != "serve":
        raise ValueError('`feature_layer` needs mode="serve"')
    queue_bytes = arguments.whole_number("queue_bytes", queue_bytes, 1)
    options = CaptureOptions(
        tree=tree,
        granularity=Granularity(tree.layers, units, output_names),
        selection=Selection(tree.layers, layers, exclude, kinds),
        flight=flight,
        optimizers=optimizers,
        scaler=checked_scaler(scaler, optimizer),
        start_step=arguments.whole_number("start_step", start_step, 0),
        every=every,
        inputs_every=arguments.whole_number("inputs_every", inputs_every, 1),
        histograms_every=arguments.whole_number("histograms_every", histograms_every, 0),
        kinds_every=arguments.intervals(kinds_every),
        every_replica=arguments.flag("every_replica", every_replica),
        window=window if mode == "serve" else None,
        queue_bytes=queue_bytes,
        tables=TableForms(tree, feature_names, mode == "serve"),
        feature_layer=None if feature_layer is None else _layer(tree, feature_layer),
        statistics=statistics,
        checks=checks,
    )
    kept_steps = arguments.whole_number("kept_steps", kept_steps, 1)
    listeners = arguments.listed("listeners", listeners)
    tensorboard = arguments.folder("tensorboard", tensorboard)
    chosen, url = chosen_trackers(tracker), places.url(None) if tracker else None
    dense_steps = arguments.whole_number("dense_steps", dense_steps, 0)
    baseline = arguments.run_id("baseline", baseline)
    callbacks = arguments.listed("on_alert", on_alert)
    stop_on = arguments.severity("stop_on", stop_on)
    project, tags = arguments.name("project", project), arguments.tags(tags)
    job_id = arguments.job_id() if id is None else None
    id = job_id or arguments.run_id("id", id)
    name = None if name is None else arguments.name("name", name)
    config_text = config_json(config, _config_refusal(notices))
    given, token = places.server(server), places.token(token)
    spool_bytes = arguments.whole_number("spool_bytes", spool_bytes, int(given == places.OFFLINE))
    identity = identify(id, name)
    capture = Capture(options, identity, notices, stopwatch)

    address = None if given == places.OFFLINE else given
    if given == places.LOCAL:
        address, token = local_server.ingest_address(), None
    board = None
    if tensorboard is not None:
        own = f"rank-{identity.rank}" if identity.rank or identity.world_size > 1 else ""
        board = TensorBoardWriter(tensorboard / own, options.start_step)
    lifecycle.finish_abandoned()
    if not isinstance(model, Beside):
        _close_earlier_runs(tree)
    kernel, destination = capture.prepare_kernel(), None
    match: Match = "id" if job_id is None else "nearest" if options.start_step else "trial"
    trial = trial_key(name, config_text, own_numbers(identity.rank))
    run_id = RunId(identity.id, match, trial, id is not None and address is not None, notices)
    if given is not None:
        hello = Hello(
            stream=secrets.token_hex(16),
            run=identity.id,
            name=identity.name,
            project=project,
            mode=mode,
            config=config_text,
            tags=tags,
            start_step=options.start_step,
            launch=identity.launch,
            rank=identity.rank,
            world_size=identity.world_size,
            environment=environment() | {"kernel": kernel},
            baseline=baseline,
            owner=user(),
            started=start_time(),
            trial=trial,
            match=match,
            process=process(),
            watch=next(_watches),
            beside=run_id.has_open_namesake and not options.start_step,
            window=window,
        )
        destination = Destination(given, address, token, queue_bytes, spool_bytes, hello)
    on_warning = partial(capture.schedule.sample_densely, dense_steps)
    kept = capture.flight.kept
    trackers = Trackers(chosen, capture.builder.series, identity.rank, notices)
    trackers.link(run_id.current, None)
    on_finding = [trackers.alert, *([kept.note_alert] if kept else [])]
    inbox = Inbox(run_id, callbacks, stop_on, on_warning, on_finding)
    sizes = (kept_steps, identity.rank, queue_bytes)
    readers = Readers(
        capture.builder.series, partial(_names, tree), listeners, board, trackers, *sizes, notices
    )

    def on_welcome(welcome: Welcome, dashboard: str | None) -> None:
        run_id.follow(welcome)
        trackers.link(run_id.current, url or dashboard)

    sender = Sender(capture.builder, destination, readers, on_welcome, inbox.receive, notices)
    run = Run(run_id, identity.name, identity.rank, capture, sender, inbox, readers, notices)
    if not isinstance(model, Beside):
        _remember(run, tree)
    capture.start()
    return run


def _layer(tree: LayerTree, given: str | nn.Module) -> Layer:
    pattern = (lambda _, module: module is given) if isinstance(given, nn.Module) else given
    return Matcher(tree.layers, pattern, "feature_layer").found[-1]


def _names(tree: LayerTree) -> list[str]:
    return [as_name(layer.name) for layer in tree.layers]


def _config_refusal(notices: Notices) -> Refuse:
    def refuse(key: str, reason: str) -> None:
        notices.warn("config", one_line(f"config entry {key!r} is left out: {reason}"), about=key)

    return refuse


def _close_earlier_runs(tree: LayerTree) -> None:
    for root in tree.roots:
        if earlier := _runs_by_root.get(id(root.module())):
            earlier._close_as_replaced()


def _remember(run: Run, tree: LayerTree) -> None:
    for root in tree.roots:
        if (module := root.module()) is not None:
            _runs_by_root[id(module)] = run
            # Another model may come to have the same address.
            weakref.finalize(module, _runs_by_root.pop, id(module), None)
