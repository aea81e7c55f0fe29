"""What a served model makes of its requests: their scores, their classes and its confidence."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch import nn

from benchmarks.inputs import foreign
from layerwatch._hooks.layers import LayerTree
from layerwatch._signals.feature_space import FeatureSpace
from layerwatch._signals.head import head_of

SIZE = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def serve(model, run, requests):
    scores = []
    with torch.inference_mode():
        for request in requests.split(8):
            model(request)
            scores += run.scores() or [None] * len(request)
    return scores


def test_foreign_images_score_high_and_a_tenth_of_them_is_an_alert(watch, client):
    service = foreign.images()
    requests, is_foreign = service.usual[:4000].clone(), np.arange(1000) % 10 == 0
    requests[3000::10] = service.foreign["digits"][:100]
    with watch(service.model, mode="serve") as run:
        scores = serve(service.model, run, requests)
    assert scores[0] is None
    assert None not in scores[256:]
    assert np.mean(np.array(scores[2000:3000]) < 0.5) == pytest.approx(0.95, abs=0.03)
    assert roc_auc_score(is_foreign, scores[3000:]) > 0.92
    (alert,) = client.alerts(run.id)
    assert "unfamiliar_inputs" in [each["rule"] for each in (alert, *alert["effects"])]


def test_classes_that_vanish(watch, client):
    service = foreign.images()
    images, labels = service.known
    with watch(service.model, mode="serve") as run:
        serve(service.model, run, torch.cat([images[:2500], images[labels != 3][-1000:]]))
    (alert,) = client.alerts(run.id)
    assert alert["rule"] == "output_shift"
    assert "class 3 is" in alert["message"]


def test_each_thread_reads_its_own_calls_score(watch):
    service = foreign.images()
    run = watch(service.model, mode="serve")
    serve(service.model, run, service.usual[:1100])
    assert run.flush()
    requests = torch.cat([service.usual[-20:], service.foreign["photographs"][:20]]).split(1)
    alone = [serve(service.model, run, each) for each in requests]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: serve(service.model, run, x), requests)) == alone
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run.score).result() is None


@pytest.mark.parametrize(("layer", "is_seen"), [(None, False), ("0", True)])
def test_the_user_names_another_layer(watch, layer, is_seen):
    """The hidden layer ignores the half of the input in which the request is foreign."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), nn.Linear(16, 8), nn.Linear(8, 2))
    model[1].weight.data[:, 8:] = 0
    run = watch(model, mode="serve", feature_layer=layer)
    serve(model, run, torch.randn(600, 16) * (torch.arange(16) < 8))
    serve(model, run, torch.randn(1, 16))
    assert (run.score() > 2) == is_seen


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("BertForSequenceClassification", "classifier"),
        ("RobertaForSequenceClassification", "classifier.out_proj"),
        ("ViTForImageClassification", "classifier"),
        ("LlamaForCausalLM", "lm_head"),
        ("BertModel", None),
    ],
)
def test_the_head_is_found(kind, head):
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**SIZE))
    found = head_of(LayerTree(model).roots[0])
    assert (found and found.name) == head


def test_an_encoders_padding_does_not_count(watch):
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**SIZE, vocab_size=50)).eval()
    run, ids = watch(model, mode="serve"), torch.randint(50, (300, 6))
    with torch.inference_mode():
        for rows in ids.split(30):
            model(rows)
        score = run.scores()[0]
        model(nn.functional.pad(rows[:1], (0, 9)), (torch.arange(15) < 6)[None].long())
    assert run.score() == pytest.approx(score, abs=0.01)


def test_a_compiled_model_is_scored_and_unchanged(watch):
    torch.manual_seed(0)
    model, requests = (
        nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)),
        torch.randn(304, 6),
    )
    expected = model(requests[:8])
    run = watch(model, mode="serve")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    scores = serve(compiled, run, requests)[-8:]
    assert scores == pytest.approx(serve(model, run, requests[-8:]), abs=1e-4)
    assert torch.equal(compiled(requests[:8]), expected)


def test_a_training_has_no_scores(watch):
    with pytest.raises(RuntimeError, match='mode="serve"'):
        watch(nn.Linear(2, 2)).score()


def test_foreign_rows_are_not_learnt():
    random, space = np.random.default_rng(0), FeatureSpace(2048)
    mixing = random.normal(size=(20, 2048)).astype(np.float32)
    usual = lambda count: random.normal(size=(count, 10)).astype(np.float32) @ mixing[:10]  # noqa: E731
    space.add(usual(1024), np.zeros(1024, int))
    rows = usual(6000)
    rows[::5] += mixing[15]
    assert space.add(rows, np.zeros(6000, int))[-1000::5].min() > 5


def test_one_users_burst_does_not_make_everyone_else_unfamiliar():
    chance, space = np.random.default_rng(0), FeatureSpace(32)
    rows = chance.normal(size=(3000, 32)).astype(np.float32)
    rows[500:780] = rows[499] + rows[500:780] / 10
    scores = space.add(rows, np.zeros(len(rows), int))
    assert (scores[800:] > 0.5).mean() < 0.1
