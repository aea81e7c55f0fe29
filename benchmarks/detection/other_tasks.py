"""Healthy trainings that are not plain classification, each with a loop of its own."""

import copy
import itertools
from collections.abc import Callable, Iterator

import torch
from sklearn.datasets import load_breast_cancer, load_diabetes
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import SGD, Adam, AdamW, RMSprop

import layerwatch
from benchmarks.detection import data

Watch = Callable[..., layerwatch.Run]
TASKS: dict[str, Callable[[Watch], layerwatch.Run]] = {}
STEPS = 800


def task(train):
    TASKS[train.__name__.replace("_", " ")] = train


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[each for a, b in pairs for each in (nn.Linear(a, b), activation())][:-1])


def drawn(size: int, *tensors: Tensor) -> list[Tensor]:
    index = torch.randint(len(tensors[0]), (size,))
    return [each[index] for each in tensors]


def fit(
    watch: Watch,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[], Tensor | dict[str, Tensor]],
    steps: int = STEPS,
) -> layerwatch.Run:
    with watch(model, optimizer) as run:
        for _ in range(steps):
            terms = found if isinstance(found := loss(), dict) else {"loss": found}
            optimizer.zero_grad()
            terms["loss"].backward()
            optimizer.step()
            run.log(terms)
    return run


def _flat_digits() -> data.Pairs:
    images, labels = data.digits()
    return images.flatten(1), labels


@task
def regression_on_raw_targets(watch: Watch) -> layerwatch.Run:
    x, y = (torch.tensor(each).float() for each in load_diabetes(return_X_y=True))
    model = mlp(10, 64, 64, 1)

    def loss() -> Tensor:
        rows, targets = drawn(16, x, y)
        return functional.mse_loss(model(rows)[:, 0], targets)

    return fit(watch, model, Adam(model.parameters(), 3e-3), loss)


@task
def table_with_heavy_tails(watch: Watch) -> layerwatch.Run:
    x, y = (torch.tensor(each).float() for each in load_breast_cancer(return_X_y=True))
    x, model = (x - x.mean(0)) / x.std(0), nn.Sequential(mlp(30, 32, 16, 1), nn.Sigmoid())

    def loss() -> Tensor:
        rows, targets = drawn(8, x, y)
        return functional.binary_cross_entropy(model(rows)[:, 0], targets)

    return fit(watch, model, Adam(model.parameters(), 2e-3), loss)


@task
def one_item_at_a_time(watch: Watch) -> layerwatch.Run:
    (x, y), model = data.fashion(), nn.Sequential(nn.Flatten(), mlp(784, 64, 10))

    def loss() -> Tensor:
        image, label = drawn(1, x, y)
        return functional.cross_entropy(model(image), label)

    return fit(watch, model, SGD(model.parameters(), 0.005), loss, 3 * STEPS)


@task
def line_fitted_exactly(watch: Watch) -> layerwatch.Run:
    truth, model = torch.randn(8, 3), nn.Linear(8, 3)

    def loss() -> Tensor:
        x = torch.randn(32, 8)
        return functional.mse_loss(model(x), x @ truth)

    return fit(watch, model, SGD(model.parameters(), 0.1), loss)


@task
def curve_fitted_with_tanh(watch: Watch) -> layerwatch.Run:
    model = mlp(1, 32, 32, 1, activation=nn.Tanh)

    def loss() -> Tensor:
        x = 6 * torch.rand(64, 1) - 3
        return functional.mse_loss(model(x), torch.sin(3 * x))

    return fit(watch, model, Adam(model.parameters(), 1e-2), loss, 2 * STEPS)


@task
def negative_log_likelihood(watch: Watch) -> layerwatch.Run:
    model = mlp(4, 32, 2)

    def loss() -> Tensor:
        x = torch.randn(64, 4)
        mean, scale = model(x).unbind(1)
        target = x[:, 0] + 0.05 * torch.randn(64)
        return -torch.distributions.Normal(mean, scale.exp()).log_prob(target).mean()

    return fit(watch, model, Adam(model.parameters(), 3e-3), loss)


class _Variational(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(784, 96, 16), mlp(8, 96, 784)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.encoder(x).chunk(2, 1)
        logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        return logits, (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2


@task
def variational_autoencoder(watch: Watch) -> layerwatch.Run:
    x, model = data.fashion()[0].flatten(1), _Variational()

    def loss() -> dict[str, Tensor]:
        (images,) = drawn(32, x)
        logits, kl = model(images)
        error = functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        return {"loss": error + kl, "kl_loss": kl, "reconstruction_loss": error}

    return fit(watch, model, Adam(model.parameters(), 1e-3), loss)


class _Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time, self.net = nn.Embedding(100, 64), mlp(64, 128, 128, 64, activation=nn.SiLU)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.net(x + 0.1 * self.time(time))


@task
def diffusion(watch: Watch) -> layerwatch.Run:
    x, model = 2 * _flat_digits()[0] - 1, _Denoiser()

    def loss() -> Tensor:
        (images,), time, noise = drawn(8, x), torch.randint(100, (8,)), torch.randn(8, 64)
        angle = time[:, None] / 64
        return functional.mse_loss(model(angle.cos() * images + angle.sin() * noise, time), noise)

    return fit(watch, model, AdamW(model.parameters(), 2e-3), loss)


@task
def contrastive_pairs(watch: Watch) -> layerwatch.Run:
    x, model = data.fashion()[0], nn.Sequential(nn.Flatten(), mlp(784, 96, 32))

    def loss() -> Tensor:
        (images,) = drawn(32, x)
        first, second = (functional.normalize(model(data.augmented(images))) for _ in range(2))
        return functional.cross_entropy(first @ second.T / 0.1, torch.arange(32))

    return fit(watch, model, Adam(model.parameters(), 1e-3), loss)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.lstm = nn.Embedding(data.VOCABULARY, 24), nn.LSTM(24, 48)
        self.head = nn.Linear(48, data.VOCABULARY)

    def forward(self, ids: Tensor, state: object) -> tuple[Tensor, list[Tensor]]:
        hidden, state = self.lstm(self.tokens(ids), state)
        return self.head(hidden), [each.detach() for each in state]


@task
def lstm_reading_in_order(watch: Watch) -> layerwatch.Run:
    model, state = _Recurrent(), None
    columns = data.characters(None)[: 8 * 16 * STEPS + 8].view(8, -1).T
    pieces = iter(columns.unfold(0, 17, 16).transpose(1, 2))

    def loss() -> Tensor:
        nonlocal state
        ids = next(pieces)
        logits, state = model(ids[:-1], state)
        return functional.cross_entropy(logits.flatten(0, 1), ids[1:].flatten())

    return fit(watch, model, RMSprop(model.parameters(), 5e-3), loss)


@task
def text_read_in_order(watch: Watch) -> layerwatch.Run:
    model = _Recurrent()
    pieces = iter(data.characters(None)[: 8 * 33 * STEPS].view(STEPS, 8, 33).transpose(1, 2))

    def loss() -> Tensor:
        ids = next(pieces)
        return functional.cross_entropy(model(ids[:-1], None)[0].flatten(0, 1), ids[1:].flatten())

    return fit(watch, model, Adam(model.parameters(), 5e-3), loss)


class _Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(64, 8)
        self.experts = nn.ModuleList(mlp(64, 32, 10) for _ in range(8))

    def forward(self, x: Tensor) -> Tensor:
        weight, chosen = self.router(x).softmax(1).max(1)
        logits = x.new_zeros(len(x), 10)
        for expert in chosen.unique().tolist():
            logits[chosen == expert] = self.experts[expert](x[chosen == expert])
        return logits * weight[:, None]


@task
def mixture_of_experts(watch: Watch) -> layerwatch.Run:
    (x, y), model = _flat_digits(), _Experts()

    def loss() -> Tensor:
        images, labels = drawn(16, x - x.mean(0), y)
        return functional.cross_entropy(model(images), labels)

    return fit(watch, model, Adam(model.parameters(), 3e-3), loss)


@task
def teacher_and_student(watch: Watch) -> layerwatch.Run:
    x, teacher = _flat_digits()[0], mlp(64, 128, 10).requires_grad_(False).eval()
    student = mlp(64, 32, 10)

    def loss() -> Tensor:
        (images,) = drawn(32, x)
        return functional.mse_loss(student(images), teacher(images))

    models = {"teacher": teacher, "student": student}
    return fit(watch, models, Adam(student.parameters(), 1e-3), loss)


@task
def adversarial_pair(watch: Watch) -> layerwatch.Run:
    x = 2 * _flat_digits()[0] - 1
    maker = nn.Sequential(mlp(16, 128, 128, 64), nn.Tanh())
    critic = mlp(64, 128, 128, 1, activation=lambda: nn.LeakyReLU(0.2))
    judging, making = (Adam(each.parameters(), 5e-4, (0.5, 0.999)) for each in (critic, maker))
    with watch({"maker": maker, "critic": critic}, [judging, making]) as run:
        for _ in range(STEPS):
            fakes = maker(torch.randn(32, 16))
            errors = (-critic(*drawn(32, x)), critic(fakes.detach()))
            critic_loss = sum(functional.softplus(each).mean() for each in errors)
            judging.zero_grad()
            critic_loss.backward()
            judging.step()
            maker_loss = functional.softplus(-critic(fakes)).mean()
            making.zero_grad()
            maker_loss.backward()
            making.step()
            run.log(d_loss=critic_loss, g_loss=maker_loss)
    return run


def _walks(policy: Callable[[Tensor], Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Agents in a plane, who are paid for being near its origin."""
    moves, places = torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]]) / 10, torch.randn(32, 2)
    while True:
        actions = policy(places)
        following = places + moves[actions]
        yield places, actions[:, None], 1 - following.norm(dim=1), following
        places = torch.where(torch.rand(32, 1) < 0.03, torch.randn(32, 2), following)


@task
def q_learning(watch: Watch) -> layerwatch.Run:
    model = mlp(2, 64, 64, 4)
    target = copy.deepcopy(model)

    @torch.no_grad()
    def explore(places: Tensor) -> Tensor:
        return torch.where(torch.rand(32) < 0.2, torch.randint(4, (32,)), model(places).argmax(1))

    walks = enumerate(_walks(explore))

    def loss() -> Tensor:
        step, (places, actions, rewards, following) = next(walks)
        if step % 100 == 0:
            target.load_state_dict(model.state_dict())
        worth = rewards + 0.9 * target(following).detach().amax(1)
        return functional.smooth_l1_loss(model(places).gather(1, actions)[:, 0], worth)

    return fit(watch, model, Adam(model.parameters(), 1e-3), loss, 2 * STEPS)


@task
def policy_gradient(watch: Watch) -> layerwatch.Run:
    model = mlp(2, 32, 32, 4, activation=nn.Tanh)
    walks = _walks(torch.no_grad()(lambda x: model(x).softmax(1).multinomial(1)[:, 0]))

    def loss() -> Tensor:
        places, actions, rewards, _ = next(walks)
        gain = 10 * (rewards - 1 + places.norm(dim=1))
        return -(model(places).log_softmax(1).gather(1, actions)[:, 0] * gain).mean()

    return fit(watch, model, Adam(model.parameters(), 2e-3), loss)


@task
def gpt2_from_scratch(watch: Watch) -> layerwatch.Run:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 32, "n_layer": 3, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    x, model = data.text(None)[0], GPT2LMHeadModel(GPT2Config(vocab_size=data.VOCABULARY, **sizes))

    def loss() -> Tensor:
        (ids,) = drawn(8, x)
        return model(ids, labels=ids, use_cache=False).loss

    return fit(watch, model, AdamW(model.parameters(), 3e-3), loss, STEPS // 2)


@task
def bert_with_padding(watch: Watch) -> layerwatch.Run:
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(vocab_size=data.VOCABULARY, intermediate_size=64, **sizes)
    x, model = data.text(None)[0], BertForMaskedLM(config)

    def loss() -> Tensor:
        mask = (torch.arange(data.CONTEXT) < torch.randint(8, data.CONTEXT + 1, (8, 1))).long()
        ids = drawn(8, x)[0] * mask
        is_hidden = (torch.rand(ids.shape) < 0.15) & (mask > 0)
        labels = ids.masked_fill(~is_hidden, -100)
        return model(ids.masked_fill(is_hidden, 1), mask, mask * 0, labels=labels).loss

    return fit(watch, model, AdamW(model.parameters(), 2e-3), loss, STEPS // 2)
