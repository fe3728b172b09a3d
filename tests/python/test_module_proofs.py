"""What a module's graph proves, what runs where it does not hold, and what opening leaves alone."""

import copy
import threading

import numpy as np
import pytest
from support.needs import package
from support.pools import gathering, outcomes

from asyncnnfw import BatchPolicy, open_session

torch, transformers = package("torch"), package("transformers")
nn = torch.nn
pytestmark = [pytest.mark.asyncio, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

random = np.random.default_rng(0)
TESTED = BatchPolicy(verify="test")
TEXT = {"vocab_size": 99, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
VISION = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 32}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


def module_of(function):
    return type("Custom", (nn.Module,), {"forward": function})().eval()


def rows(*shape):
    return random.standard_normal(shape, np.float32)


async def assert_own_answers(session, module, requests, tolerance=1e-4):
    for request, outputs in zip(requests, await outcomes(session, requests), strict=True):
        with torch.no_grad():
            result = copy.deepcopy(module)(torch.tensor(request))
        wanted = result if torch.is_tensor(result) else result[0]
        np.testing.assert_allclose(outputs[0], wanted.float(), atol=tolerance, strict=False)


def detr():
    backbone = transformers.ResNetConfig(**RESNET, out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    return transformers.DetrModel(transformers.DetrConfig(backbone_config=backbone, **sizes))


PROVED = {
    "ResNet": (lambda: transformers.ResNetModel(transformers.ResNetConfig(**RESNET)), (3, 32, 32)),
    "ViT": (lambda: transformers.ViTModel(transformers.ViTConfig(**VISION)), (3, 32, 32)),
    "DINOv2": (lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VISION)), (3, 28, 28)),
    "DETR": (detr, (3, 32, 32)),
    "LSTM": (lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), (5, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), (5, 8)),
}


@pytest.mark.parametrize(("make", "shape"), PROVED.values(), ids=PROVED)
async def test_common_modules_are_proved(make, shape):
    module = make().eval()
    async with open_session(module, examples=[rows(1, *shape)], **gathering(4)) as session:
        assert session.batching.evidence == "proved"
        await assert_own_answers(session, module, list(rows(4, 1, *shape)))


async def test_mixing_that_no_trial_shows_is_refused_by_name():
    module = module_of(lambda self, x: torch.where(x == 0.375, x.mean(0), x))
    for batching in True, TESTED:
        async with open_session(module, examples=[rows(1, 4)], batching=batching) as session:
            assert session.batching.reason.startswith("aten.mean reduces across the rows")


async def test_a_request_outside_the_guards_runs_on_the_module_alone_and_whole():
    module = module_of(lambda self, x: x.cumsum(0) if x.shape[1] > 6 or x.shape[1] % 2 else -x)
    policy = BatchPolicy(max_size=4)
    async with open_session(module, examples=[rows(1, 2), rows(1, 4)], batching=policy) as session:
        assert session.batching.evidence == "proved"
        requests = [rows(n, length) for n in (1, 2, 9) for length in (1, 4, 5, 6, 8)] * 8
        await assert_own_answers(session, module, requests)


async def test_batches_stay_within_a_guard_on_the_number_of_rows():
    module = module_of(lambda self, x: -x if x.shape[0] < 6 else x.flip(0))
    async with open_session(module, examples=[rows(1, 4)]) as session:
        assert (session.batching.evidence, session.batching.max_size) == ("proved", 5)
        await assert_own_answers(session, module, [rows(n, 4) for n in (1, 1, 2, 7) * 20])


def hooked():
    module = nn.Linear(4, 4).eval()
    module.register_forward_hook(lambda *_: None)
    return module


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.notes, self.lock = {"seen": [0]}, threading.Lock()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.notes["seen"][0] += len(x)
        return x + self.total.add_(x.sum(0))


UNPROVED = {
    "has hooks": hooked,
    "changes itself": lambda: Counts().eval(),
    "TorchScript": lambda: torch.jit.script(nn.Linear(4, 4).eval()),
    "cannot export": lambda: module_of(lambda self, x: x if x.sum() > 0 else -x),
    "disagrees with it": lambda: module_of(lambda self, x: x + torch.compiler.is_exporting()),
    "depends on the number of rows": lambda: module_of(
        lambda self, x: x.clamp(max=1e4) if x.shape[0] == 1 else x
    ),
    "aten.squeeze has no rule": lambda: module_of(lambda self, x: x[:, None].squeeze()[None]),
    "aten._assert_async": lambda: module_of(lambda self, x: torch._assert_async(x.any()) or x),
    "a write to a view": lambda: module_of(
        lambda self, x: [y := x + 1, nn.functional.dropout(y, training=False).mul_(x.sum(0))][0]
    ),
    "has no rule": lambda: module_of(lambda self, x: x + 0 * torch.rand_like(x)),
}


@pytest.mark.parametrize(("reason", "make"), UNPROVED.items(), ids=UNPROVED)
async def test_any_other_module_runs_singly_on_one_worker(reason, make, capfd):
    async with open_session(make(), examples=[rows(1, 4)]) as session:
        assert not session.batching.enabled and session.stats().devices["cpu"].workers == 1
        assert reason in session.batching.reason and "verify='test'" in session.batching.reason
    assert "def forward" not in capfd.readouterr().err


@pytest.mark.parametrize("batching", [True, False, TESTED, BatchPolicy(verify=False)], ids=repr)
async def test_opening_leaves_the_module_as_it_was(batching):
    module, x = Counts().eval(), rows(1, 4)
    async with open_session(module, examples=[x + 1], batching=batching) as session:
        assert module.notes == {"seen": [0]} and not module.total.any()
        np.testing.assert_array_equal((await session.run(x))[0], 2 * x)


class Taps(nn.Module):
    """Its hook holds it in a closure, and it has attributes that a plain copy would spoil."""

    UNSET = object()

    def __init__(self):
        super().__init__()
        self.layer, self.found, self.scale, self.xp = nn.Linear(4, 4), {}, self.UNSET, np
        self.layer.register_forward_hook(lambda _, __, y: self.found.update(y=y))

    def forward(self, x):
        self.layer(x)
        return self.found["y"] if self.scale is self.UNSET else None


class Rewrites(nn.Linear):
    def forward(self, x):
        self.weight.data *= 2
        self.bias.data = self.bias + 1
        return super().forward(x)


@pytest.mark.parametrize("batching", [True, False, TESTED], ids=repr)
async def test_opening_leaves_weights_and_what_hooks_write_to_as_they_were(batching):
    module = nn.Sequential(Rewrites(4, 4), Taps()).eval()
    before = copy.deepcopy(module.state_dict())
    async with open_session(module, examples=[rows(1, 4)], batching=batching):
        assert all(torch.equal(before[name], t) for name, t in module.state_dict().items())
        assert not module[1].found


async def test_a_lazy_module_opens():
    module = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).eval()
    async with open_session(module, examples=[rows(1, 4)]) as session:
        assert module[0].has_uninitialized_params()
        assert (await session.run(rows(2, 4)))[0].shape == (2, 3)


class Classifier(nn.Module):
    def __init__(self, nested, pad):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.words, self.pad = nn.Embedding(9, 8), pad
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested)

    def forward(self, ids):
        return self.encoder(self.words(ids), src_key_padding_mask=ids == self.pad).mean(1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(("nested", "pad"), [(True, 0), (True, 7), (False, 0)])
async def test_an_encoder_that_zeroes_masked_places_only_when_not_traced(nested, pad):
    module = Classifier(nested, pad).eval()
    async with open_session(module, examples=[np.array([[1, 2, 3, 4]])]) as session:
        assert session.batching.enabled != nested
        assert not nested or "enable_nested_tensor=False" in session.batching.reason
        await assert_own_answers(session, module, [np.array([[1, 2, pad, pad]])] * 4)


class Pools(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.words, self.pool = nn.Embedding(9, 8), pool
        self.register_buffer("band", torch.full((600, 600), -torch.inf).triu(300).T)

    def forward(self, input_ids, attention_mask):
        return self.pool(self, self.words(input_ids), attention_mask[..., None])


def maximum(self, x, mask):
    x[mask.expand_as(x) == 0] = -1e9
    return x.max(1).values


def in_a_window(self, x, mask):
    """A place far into the padding sees no token, so its weights are NaN."""
    length = x.shape[1]
    for _ in range(2):
        scores = (x @ x.mT).masked_fill(mask.mT == 0, -torch.inf)
        x = (scores + self.band[None, :length, :length]).softmax(-1) @ x
    return x


@pytest.mark.parametrize(
    ("pool", "padding"),
    [
        (maximum, "proved"),
        (lambda self, x, mask: (x.relu().log1p() * mask).amax(1), "proved"),
        (lambda self, x, mask: (x / (x.std(-1, keepdim=True) + 1e-6) * mask).sum(1), "proved"),
        (in_a_window, None),
    ],
)
async def test_padding_in_modules_written_by_hand(pool, padding):
    example = {"input_ids": [[1, 2, 3, 4]], "attention_mask": [[1, 1, 1, 1]]}
    async with open_session(Pools(pool).eval(), examples=[example]) as session:
        assert (session.batching.evidence, session.batching.padding) == ("proved", padding)


async def test_the_graph_follows_new_weights_and_buffers():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    async with open_session(module, examples=[rows(1, 4)], **gathering(4)) as session:
        module.load_state_dict({name: t * 2 + 1 for name, t in module.state_dict().items()})
        await assert_own_answers(session, module, list(rows(4, 1, 4)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
async def test_a_mixture_of_experts_passes_the_trial(dtype):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    config = transformers.MixtralConfig(**TEXT | {"hidden_size": 64}, **sizes)
    module, requests = (
        transformers.MixtralModel(config).eval().to(dtype),
        random.integers(99, size=(8, 1, 9)),
    )
    async with open_session(module, examples=[requests[0]], batching=TESTED) as session:
        assert (session.batching.evidence, session.batching.reason) == ("tested", None)
        await assert_own_answers(session, module, list(requests), 4 * torch.finfo(dtype).eps + 1e-5)


async def test_bfloat16_does_not_excuse_mixing():
    function = lambda x: (t := torch.tensor(x).bfloat16()) + t.mean(0) / 100  # noqa: E731
    async with open_session(function, examples=[rows(1, 64)], batching=TESTED) as session:
        assert "changes output" in session.batching.reason
