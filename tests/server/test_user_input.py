"""Rules, settings, silences and destinations as people type them, and the words of a refusal."""

import secrets

import pytest

from layerwatch import QueryError
from layerwatch_server._config import _ConfigError, _parse

RULE = '[[rules]]\nname = "loud"\n'
DESTINATION = '[[destinations]]\nname = "team"\nurl = "http://127.0.0.1/s3cret"\n'


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ('severity = "Critical"', "severity", "critical"),
        ('Severity = " WARN "', "severity", "warning"),
        ('kind = "Grad Output"', "kind", "grad_output"),
        ('field = "abs-mean"', "field", "abs_mean"),
        ('phase = "validation"', "phase", "eval"),
        ('below = "-1e3"', "below", -1000),
        ("for-steps = 1e3", "for_steps", 1000),
        ('for_seconds = "10m"', "for_seconds", 600),
        ('for_seconds = "1.5 Hours"', "for_seconds", 5400),
        ("layer = 0", "layer", "0"),
        ('tags = "big"', "tags", ["big"]),
        ('enabled = "No"', "enabled", False),
    ],
)
def test_a_rule_is_read_as_it_was_meant(line, field, value):
    (rule,) = _parse(f"{RULE}above = 5\n{line}".encode())[0].rules.values()
    assert getattr(rule, field) == value


def test_so_are_settings_and_destinations():
    text = '[Detectors.Loss-Spike]\nSigmas = "9"\n[projects.gpt.detectors.loss_spike]\nsigmas = 7\n'
    text += f'{DESTINATION}type = "Slack"\nseverity = "CRITICAL"\nprojects = "gpt*"'
    policy, (notifier,), _ = _parse(text.encode())
    assert [policy.settings(each, "loss_spike").sigmas for each in ("any", "gpt")] == [9, 7]
    found = notifier.destination
    assert (found.type, found.severity, found.projects) == ("slack", "critical", ["gpt*"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[[rules]]\nname = "too loud"\nabove = 1', "one word of letters"),
        (f"{RULE}abov = 1",
         "`rules.0.abov` (in 'loud'): is not a known field; did you mean `above`?"),
        (f'{RULE}above = "1,000"', "`rules.0.above` (in 'loud'): must be a number, such as 1000"),
        (f'{RULE}above = "1.000"', "could be read in two ways"),
        (f"{RULE}above = true", "must be a number"),
        (f"{RULE}above = nan", "must be a finite number"),
        (f"{RULE}above = 1\nAbove = 2", "is given twice"),
        (f"{RULE}above = 1\nlayer = 1.10", "must be text, in quotes"),
        (f'{RULE}above = 1\ntags = "a, b"', 'must be a list, such as ["a", "b"]'),
        (f"{RULE}above = 1\nfor_steps = 2.5", "must be a whole number"),
        (f"{RULE}above = 1\nfor_steps = -1", "must be at least 0"),
        (f'{RULE}above = 1\nseverity = "high"',
         "must be 'info', 'warning' or 'critical', and not 'high'"),
        (RULE, "(in 'loud'): give one condition"),
        ("[[rules]]\nabove = 1", "`rules.0.name`: is missing"),
        ('[rules]\nname = "a"', "begin each item with [[rules]]"),
        ('[[rule]]\nname = "a"', "did you mean `rules`?"),
        (f"{RULE}severity = critical", "line 3, column 12); put text in quotes"),
        (f"{RULE}enabled = False", "in lower case"),
        (f"{RULE}above = 0,5", "write a number as"),
        (f"{RULE}advice = \u201cStop\u201d", "straight quotes"),
        (f"{RULE}above: 5", "with an equals sign"),
        ("[detectors.los_spike]", "did you mean `loss_spike`?"),
        ("[detectors.run_lost]\nseconds = 900", "`run_lost.seconds`: must be at most 240"),
        ('public_url = "lab.example.org"', "must be an address such as https://"),
        (f'{DESTINATION}type = "email"', "apprise sends email"),
        (f'{DESTINATION}type = "slack"\nproject = "a"',
         "(in 'team'): is not a known field; did you mean `projects`?"),
    ],
)  # fmt: skip
def test_a_wrong_file_is_refused_in_plain_words(text, words):
    with pytest.raises(_ConfigError) as refusal:
        _parse(text.encode())
    assert words in str(refusal.value)
    assert "s3cret" not in str(refusal.value)


def test_the_same_holds_over_http(client):
    project = secrets.token_hex(4)
    rule = client.put_rule("loud", project=project, above="1e3", severity="Critical", layer=None)
    assert (rule["above"], rule["severity"], rule["layer"]) == (1000, "critical", "*")
    assert client.tune("Loss Spike", project=project, Sigmas="9")["settings"]["sigmas"] == 9
    silence = client.silence("2h", project=project, rule="Non-Finite", severity="Warning")
    assert (silence["rule"], silence["severity"]) == ("non_finite", "warning")
    assert silence["until"] - silence["created"] == pytest.approx(7200)
    client.end_silence(silence["id"])
    for wrong, words in [
        (lambda: client.put_rule("too loud", above=1), "`name`: must be one word"),
        (lambda: client.silence(0), "`seconds`: must be above 0"),
        (lambda: client.silence(60, rule="nonfinite"), "did you mean `non_finite`"),
        (lambda: client.silence(60, layers="a"), "`layers`: is not a known field; did you mean"),
        (lambda: client.tune("loss_spike", sigma=3), "did you mean `sigmas`"),
    ]:
        with pytest.raises(QueryError, match=words):
            wrong()
