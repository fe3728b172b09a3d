"""No random module's rows are proved and yet give a row another result in a batch.

Only the graph is judged, since a trial would hide its mistakes. ASYNCNNFW_GRAPHS=2000 tries more.
"""

import os

import numpy as np
import pytest
from support.needs import package

from asyncnnfw._proof.analysis import analyse

torch = package("torch")
F = torch.nn.functional
MODULES = int(os.environ.get("ASYNCNNFW_GRAPHS", "80"))
pytestmark = pytest.mark.timeout(120 + 5 * MODULES)

W = torch.linspace(-1, 1, 16).reshape(4, 4).sin()


def assigned(x, axis):
    y = x.clone()
    y.select(axis, 0).copy_(x.select(axis, -1) * 2)
    return y


def through_a_view(x, axis):
    y = x + 1
    y.transpose(1, 2).add_(x.amax(axis, keepdim=True).transpose(1, 2))
    return y


def after_dropout(x, axis):
    y = x + 1
    F.dropout(y, training=False).mul_(x.mean(axis, keepdim=True))
    return y


def places(x, axis):
    return torch.arange(x.shape[axis]).view([-1 if i == axis else 1 for i in range(3)])


# Each keeps the shape (n, 4, 4). Most mix the rows when `a` is 0, and some do regardless.
STEPS = [
    lambda x, a: x.softmax(a),
    lambda x, a: x - x.mean(a, keepdim=True),
    lambda x, a: x + x.max(a, keepdim=True).values,
    lambda x, a: x / (1 + x.norm(dim=a, keepdim=True)),
    lambda x, a: x * x.var(a, keepdim=True, correction=0),
    lambda x, a: x + x.argmax(a, keepdim=True),
    lambda x, a: torch.where((x > 1).any(a, keepdim=True), x, -x),
    lambda x, a: x.clamp(min=x.amax((a, 2), keepdim=True) - 2),
    lambda x, a: x.cumsum(a),
    lambda x, a: x.cummax(a).values,
    lambda x, a: x.flip(a),
    lambda x, a: x.roll(1, a),
    lambda x, a: x.roll(x.shape[a], 1),
    lambda x, a: x.sort(a).values,
    lambda x, a: x + x.topk(1, a).values,
    lambda x, a: x + x.select(a, 0).unsqueeze(a),
    lambda x, a: x + x.narrow(a, x.shape[a] - 1, 1),
    lambda x, a: x + places(x, a),
    lambda x, a: x / x.shape[a],
    lambda x, a: x * x.shape[a] ** 0.5,
    lambda x, a: x + torch.full_like(x, x.shape[a]),
    lambda x, a: x.index_select(a, torch.arange(x.shape[a]) // 2),
    lambda x, a: x.gather(a, (x > 0).long() * (x.shape[a] - 1)),
    lambda x, a: (
        x + x[torch.arange(x.shape[0]) // (2 if a == 0 else 1), x[:, 0].argmax(1)][:, None]
    ),
    lambda x, a: x.transpose(a, 1).reshape(x.shape),
    lambda x, a: x.movedim(a, 2).flatten().view_as(x),
    lambda x, a: x.transpose(a, 2).tril().transpose(a, 2),
    lambda x, a: torch.cat([x, -x], a).chunk(2, a)[1],
    lambda x, a: torch.stack([x, 2 * x], a).sum(1),
    lambda x, a: x.repeat(2, 1, 1).view(*((-1, 2) if a == 0 else (2, -1)), 4, 4).sum(int(a == 0)),
    lambda x, a: F.pad(x.transpose(a, 2), (1, -1)).transpose(a, 2),
    lambda x, a: F.avg_pool1d(x.transpose(a, 2), 3, 1, 1).transpose(a, 2),
    lambda x, a: F.conv2d(x.transpose(a, 2)[:, None], W[None, None, :3, :3], padding=1)[
        :, 0
    ].transpose(a, 2),
    lambda x, a: F.layer_norm(x, x.shape[max(a, 1) :]),
    lambda x, a: F.group_norm(x.transpose(a, 2), 1).transpose(a, 2),
    lambda x, a: F.normalize(x, dim=a),
    lambda x, a: F.linear(x, W, W[0]).relu_(),
    lambda x, a: torch.einsum(["nij,mij->nij", "nij,nkj->nik", "nij,nik->njk"][a], x, x.tanh()),
    lambda x, a: F.scaled_dot_product_attention(*[x.transpose(a, 1)] * 3).transpose(a, 1),
    lambda x, a: torch.lerp(x, x.diagonal(0, 1, 2)[..., None], 0.3),
    lambda x, a: (
        x + torch.cdist(x.transpose(a, 1), x.transpose(a, 1)).sum(2)[..., None].transpose(a, 1)
    ),
    assigned,
    through_a_view,
    after_dropout,
]


class Random(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        random = np.random.default_rng(seed)
        chosen = [seed % len(STEPS), *random.integers(len(STEPS), size=random.integers(3))]
        self.steps = [(STEPS[i], int(random.choice(3, p=[0.2, 0.4, 0.4]))) for i in chosen]

    def forward(self, *tensors):
        (x,) = tensors
        for step, axis in self.steps:
            x = step(x, axis)
        return (x,)


def test_a_proved_modules_rows_stay_apart():
    from asyncnnfw._python.traced import Traced

    torch.manual_seed(0)
    x, proved, wrong = torch.randn(5, 4, 4) * torch.tensor([1, 3, 0, 1, 50])[:, None, None], 0, []
    for seed in range(MODULES):
        module = Random(seed)
        try:
            traced = Traced(module, [x[:3]], [[0]], [0])
        except Exception:
            continue
        analysis = analyse(traced.graph, [("batch", 4, 4)], ["y"], {0: 0})
        if analysis.proves and traced.most_rows(((1, 4, 4),), 5) == 5:
            proved += 1
            alone = torch.cat([module(row[None])[0] for row in x])
            (together,) = traced.on(torch.device("cpu"))(x)
            sizes = alone.nan_to_num(0, 0, 0).abs().amax((1, 2), keepdim=True) + 1
            wrong += [seed] * (not torch.allclose(together / sizes, alone / sizes, 0, 1e-3, True))
    assert not wrong
    assert 0.3 < proved / MODULES < 0.8
