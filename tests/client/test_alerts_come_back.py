"""What an alert does in the watched process."""

import math
import threading

import pytest

import layerwatch
from tests.support.training import batch, mlp, sgd, steps_of, train


def test_a_warning_a_callback_and_should_stop(watch, client, notices):
    heard = []
    run = watch(mlp(), on_alert=[lambda alert: 1 / 0, heard.append])
    run.log({"accuracy\x1b[2J": math.nan})
    assert run.flush()
    assert not run.should_stop
    run.log(loss=math.nan)
    assert run.flush()
    assert run.should_stop
    (alert,) = client.alerts(run.id)
    assert [each.severity for each in heard] == ["warning", "critical"]
    assert heard[1] == layerwatch.Alert(**{name: alert[name] for name in vars(heard[1])})
    said = [text for text in notices.alerts if "alert non_finite" in text]
    assert len(said) == 2
    assert "\x1b" not in "".join(said)
    assert sum("ZeroDivisionError" in text for text in notices.warnings) == 2


def test_stop_on_sets_the_severity(watch):
    run = watch(mlp(), stop_on="warning")
    run.log(accuracy=math.nan)
    assert run.flush()
    assert run.should_stop


def test_a_callback_that_hangs_holds_up_nothing(watch, client):
    release = threading.Event()
    run = watch(mlp(), on_alert=lambda alert: release.wait())
    for name in ("accuracy", "loss"):
        run.log({name: math.nan})
        assert run.flush(1.5)
    assert run.should_stop
    release.set()


@pytest.mark.parametrize(("dense_steps", "extra"), [(5, [14, 15, 16, 17, 18]), (0, [])])
def test_steps_after_an_alert_are_all_sampled(watch, read, dense_steps, extra):
    model = mlp()
    run = watch(model, optimizer := sgd(model), dense_steps=dense_steps)

    def inputs(step):
        if step == 13:
            run.log(accuracy=math.nan)
            assert run.flush()
        return batch(step)

    train(model, optimizer, 25, inputs=inputs)
    for kind in ("output", "grad_output", "update"):
        assert steps_of(read(run, layer="0", kind=kind)) == [0, 10, *extra, 20]


@pytest.mark.parametrize(
    "option", [{"stop_on": "fatal"}, {"on_alert": 3}, {"dense_steps": -1}, {"baseline": "a/b"}]
)
def test_a_wrong_option_raises(watch, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        watch(mlp(), **option)
