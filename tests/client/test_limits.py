"""What a job is told when it passes a limit, or gives what cannot be stored."""

from omegaconf import OmegaConf

from layerwatch_proto import limits
from tests.support.training import batch, mlp


def test_many_refusals_mute_no_other_warning(watch, notices):
    with watch(mlp()) as run:
        run.log({f"name {number}": "text" for number in range(150)})
    run.log(loss=1)
    assert len(notices.warnings) == 101
    assert "no more like this" in notices.warnings[99]
    assert "is closed" in notices.warnings[100]


def test_the_job_is_told_of_the_limit_on_series(watch, client, notices, monkeypatch):
    monkeypatch.setattr(limits, "SERIES_PER_RUN", 3)
    with watch(model := mlp()) as run:
        run.log(a=1, b=2, c=3, d=4)
        model(batch())
    (warning,) = notices.warnings
    assert "the limit, and skips new ones, first the metric 'd'" in warning
    assert client.run(run.id)["skipped"]["too many series in one run"] > 1


def test_an_unset_value_in_a_config_loses_only_itself(watch, client, notices):
    config = OmegaConf.create(
        {
            "width": 16,
            "net": {"sizes": [8, "${width}", "???"], "deep": {"out": "${unknown:x}", "kept": 1}},
            "seed": "???",
        }
    )
    with watch(mlp(), config=config) as run:
        pass
    expected = {"width": 16, "net": {"sizes": [8, 16, None], "deep": {"kept": 1}}}
    assert client.run(run.id)["config"] == expected
    assert [each.split("'")[1] for each in notices.warnings] == [
        "net.sizes.2",
        "net.deep.out",
        "seed",
    ]
