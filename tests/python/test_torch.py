"""PyTorch's modules and programs: run as they are, exported, and raced."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.needs import package

from asyncnnfw import InferenceError, InputError, ModelError, UnsupportedError, sync, tune
from asyncnnfw._cli import main
from asyncnnfw._runtime.cpus import usable_cpus

torch = package("torch")
nn = torch.nn

# PyTorch's exporter uses parts of PyTorch that are deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
ENGINES = ("torch", "onnxruntime")


def dense():
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Tanh(), nn.Linear(16, 3)
    return nn.Sequential(*layers).eval()


def module_of(function):
    return type("Custom", (nn.Module,), {"forward": function})().eval()


def program_of(module, dynamic=True, rows=2):
    shapes = [{0: torch.export.Dim.DYNAMIC}] if dynamic else None
    return torch.export.export(module, (torch.tensor(X[:rows]),), dynamic_shapes=shapes)


def assert_serves(session, module, expected=None):
    with ThreadPoolExecutor(8) as threads:
        results = [outputs[0] for outputs in threads.map(session.run, X[:, None])]
    expected = module(torch.tensor(X)).detach() if expected is None else expected
    np.testing.assert_allclose(np.vstack(results), expected, atol=1e-5)


@pytest.mark.parametrize("engine", [*ENGINES, "openvino"])
def test_a_module_is_batched(engine):
    module = dense()
    with sync.open_session(module, engine=engine, examples=[X[:1].astype(float)]) as session:
        assert (session.engine, session.batching.evidence) == (engine, "proved")
        assert [(i.name, i.shape, i.dtype) for i in session.inputs] == [("input", (None, 8), "f4")]
        assert [(o.name, o.shape) for o in session.outputs] == [("output_0", (None, 3))]
        assert_serves(session, module)
        assert session.run(torch.tensor(X))[0].shape == (32, 3)
    assert not module.training


def test_it_runs_under_inference_mode_on_its_own_threads():
    def forward(self, x):
        facts = torch.is_inference_mode_enabled(), torch.get_num_threads()
        return torch.tensor([facts] * len(x))

    def threads_of_a_new_thread():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(torch.get_num_threads).result()

    usual = torch.get_num_threads()
    with sync.open_session(module_of(forward), examples=[X], threads=usual + 1) as session:
        assert session.run(X[:1])[0].tolist() == [[True, usual + 1]]
        assert torch.get_num_threads() == threads_of_a_new_thread() == usual


class Remembers(nn.Module):
    """It stores its input, but only one that no example or trial has."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        if x[0, 0] != 12345:
            return x * self.scale
        self.last = x
        BOTH_RUNNING.wait(60)
        return self.last * self.scale


BOTH_RUNNING = threading.Barrier(2)


def test_two_workers_share_the_weights_and_nothing_else():
    module, requests = Remembers().eval(), [np.float32([[12345, i]]) for i in range(2)]
    options = {"examples": [X[:, :2]], "batching": False, "workers": 2}
    with sync.open_session(module, **options) as session, ThreadPoolExecutor(2) as threads:
        module.load_state_dict({"scale": torch.tensor(2.0)})
        results = [outputs[0] for outputs in threads.map(session.run, requests)]
    np.testing.assert_array_equal(results, [2 * x for x in requests])


def test_a_module_that_may_keep_state_gets_one_worker():
    counts = module_of(lambda self, x: self.sizes.append(len(x)) or x)
    counts.sizes = []
    in_place = module_of(lambda self, x: x + 0 * self.calls.add_(1))
    in_place.register_buffer("calls", torch.zeros(()))
    hooked, locked = dense(), dense()
    hooked[0].register_forward_hook(lambda *_: None)
    locked.lock = threading.Lock()

    def workers(model):
        with sync.open_session(model, examples=[X], batching=False) as session:
            return session.stats().devices["cpu"].workers

    assert [workers(m) for m in (counts, in_place, program_of(in_place), hooked, locked)] == [1] * 5
    assert workers(dense()) == workers(program_of(dense())) == min(2, usable_cpus())


def test_training_mode_is_an_error_at_open_and_later():
    module = dense()
    with sync.open_session(module, examples=[X]) as session:
        module.train()
        with pytest.raises(InferenceError, match="training mode"):
            session.run(X)
    for engine in ENGINES:
        with pytest.raises(ModelError, match=r"Sequential is in training mode.*model\.eval\(\)"):
            sync.open_session(module, engine=engine, examples=[X])
    program = program_of(module)
    for model in (program, program.module()):
        with pytest.raises(ModelError, match="training mode"):
            sync.open_session(model, examples=[X])
    module.eval()[2].train()
    with pytest.raises(ModelError, match="part '2' of"):
        sync.open_session(module, examples=[X])


@pytest.mark.parametrize(("dynamic", "rows"), [(True, 2), (False, 4), (False, 1)])
def test_a_program_needs_no_examples(dynamic, rows):
    module = dense()
    with sync.open_session(program_of(module, dynamic, rows)) as session:
        assert session.inputs[0].shape == (None if dynamic else rows, 8)
        assert session.batching.enabled == (rows > 1)
        assert_serves(session, module)


def test_a_programs_own_module_and_its_export_run():
    module = dense()
    program = program_of(module)
    for model, engine in ((program.module(), "torch"), (program, "onnxruntime")):
        with sync.open_session(model, engine=engine, examples=[X]) as session:
            assert_serves(session, module)


def test_a_program_keeps_its_keywords_and_constants():
    module = module_of(lambda self, x, times, *, shift: {"y": x * times + shift})
    x = torch.tensor(X[:2])
    program = torch.export.export(module, (x, 3), {"shift": x + 1})
    with sync.open_session(program) as session:
        outputs = session.run({"shift": X[2:4], "x": X[:2]})
    np.testing.assert_allclose(outputs["y"], X[:2] * 3 + X[2:4])


def test_a_pt2_file_needs_the_engine_to_be_named(tmp_path, capsys):
    module, path = dense(), tmp_path / "model.pt2"
    torch.export.save(program_of(module), path)
    for engine in ("auto", "onnxruntime"):
        with pytest.raises(ModelError, match=r"can run code.*\n.*engine='torch'"):
            sync.open_session(path, engine=engine)
    for model in (path, path.read_bytes()):
        with sync.open_session(model, engine="torch") as session:
            assert_serves(session, module)
    assert main(["inspect", str(path), "--engine", "torch"]) == 0
    assert "proved" in capsys.readouterr().out
    with pytest.raises(ModelError, match="PyTorch cannot load"):
        sync.open_session(path.read_bytes()[:500], engine="torch")


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_other_pytorch_files_get_the_lines_that_load_them(tmp_path, engine):
    module, path = dense(), tmp_path / "weights.pt"
    save_file = package("safetensors.torch").save_file
    savers = [
        lambda: torch.save(module.state_dict(), path),
        lambda: torch.save(module.state_dict(), path, _use_new_zipfile_serialization=False),
        lambda: save_file(module.state_dict(), path),
        lambda: torch.jit.script(module).save(path),
    ]
    for save in savers:
        save()
        with pytest.raises(ModelError) as caught:
            sync.open_session(path, engine=engine)
        _, load, opening = str(caught.value).splitlines()
        blank = dense().train()
        nn.init.zeros_(blank[0].weight)
        names = {"model": blank, "torch": torch, "safetensors": package("safetensors")}
        exec(load.strip(), names)
        assert "open_session(model.eval(), examples=[x])" in opening
        with sync.open_session(names["model"].eval(), examples=[X]) as session:
            assert_serves(session, module)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_hugging_face_model_takes_its_tokenizers_output(engine):
    transformers = package("transformers")
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    model = transformers.BertModel(config).eval()
    texts = [" ".join("abcdefgh"[:n]) for n in range(1, 9)] * 4
    examples = [tokenizer(["a b c d e"], return_tensors="pt")]
    with sync.open_session(model, engine=engine, examples=examples) as session:
        assert (session.batching.evidence, session.batching.padding) == ("proved", "proved")
        with ThreadPoolExecutor(8) as threads:
            results = list(threads.map(session.run, (tokenizer([text]) for text in texts)))
        with pytest.raises(InferenceError):
            session.run({**examples[0], "input_ids": np.full((1, 7), 99)})
    for text, outputs in zip(texts, results, strict=True):
        expected = model(**tokenizer([text], return_tensors="pt"))
        assert list(outputs.keys()) == ["last_hidden_state", "pooler_output"]
        for name, array in outputs.items():
            np.testing.assert_allclose(array, expected[name].detach(), atol=1e-4)


def test_a_decoders_cache_is_left_out():
    transformers = package("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    with sync.open_session(model, examples=[{"input_ids": [[1, 2, 3]]}]) as session:
        assert [(o.name, o.shape) for o in session.outputs] == [("logits", (None, 3, 9))]


def test_an_export_that_fails_or_differs_is_refused():
    branches = module_of(lambda self, x: x if x.sum() > 0 else -x)
    differs = module_of(lambda self, x: x + torch.compiler.is_exporting())
    for module, message in ((branches, "cannot export"), (differs, "disagrees with it on output")):
        with pytest.raises(ModelError, match=f"{message}.*engine='torch'"):
            sync.open_session(module, engine="onnxruntime", examples=[X])


def test_a_branch_on_a_size_is_never_lost_in_an_export():
    examples = [X[:2, :3], X[:2, :4]]
    by_length = module_of(lambda self, x: x if x.shape[1] <= 6 else -x)
    with sync.open_session(by_length, engine="onnxruntime", examples=examples) as session:
        np.testing.assert_array_equal(session.run(X[:1, :6])[0], X[:1, :6])
        with pytest.raises(InputError, match="to 6 on axis 1"):
            session.run(X[:1, :7])
    even = [X[:2, :4], X[:2, :6]]
    for forward, message in (
        (lambda self, x: x if x.shape[0] < 9 else -x, "holds only for 0 to 8 rows"),
        (lambda self, x: x if x.shape[1] % 2 else -x, "cannot export|disagrees"),
    ):
        with pytest.raises(ModelError, match=message):
            sync.open_session(module_of(forward), engine="onnxruntime", examples=even)


def test_an_export_keeps_only_the_wanted_outputs_and_can_be_isolated():
    module = module_of(lambda self, x: {"a": x + 1, "b": x.sum(1)})
    options = {"outputs": ["b"], "input_shapes": {"x": (None, range(1, 10))}}
    options |= {"engine": "onnxruntime", "isolation": "process"}
    with sync.open_session(module, examples=[X], **options) as session:
        assert dict(session.run(np.ones((1, 9)))) == {"b": 9}
        with pytest.raises(InputError, match="from 1 to 9"):
            session.run(np.ones((1, 10)))


def test_a_module_serves_and_opens_while_it_is_exported():
    module, stop = dense(), threading.Event()
    expected = module(torch.tensor(X)).detach()

    def call():
        while not stop.is_set():
            np.testing.assert_allclose(session.run(X)[0], expected, atol=1e-5)

    with sync.open_session(module, examples=[X]) as session, ThreadPoolExecutor(1) as thread:
        caller = thread.submit(call)
        try:
            with ThreadPoolExecutor(1) as other:
                export = other.submit(sync.open_session, module, engine="onnxruntime", examples=[X])
                while not export.done():
                    with sync.open_session(module, examples=[X], workers=2) as meanwhile:
                        assert_serves(meanwhile, module, expected)
            export.result().close()
        finally:
            stop.set()
        caller.result()


def test_a_gpu_that_is_not_there_is_an_error():
    device = f"gpu:{torch.cuda.device_count()}"
    with pytest.raises(UnsupportedError, match="CUDA devices"):
        sync.open_session(dense(), examples=[X], device=device)
    with pytest.raises(ModelError, match="has weights on meta"):
        sync.open_session(dense().to("meta"), examples=[X])


@pytest.mark.asyncio
async def test_tune_races_the_module_against_its_export(monkeypatch):
    exports, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: exports.append(1) or export(*a, **k))
    module = dense()
    tuning = await tune(module, examples=[X[:1], X[1:2]], budget=10, callers=16)
    assert {trial.options["engine"] for trial in tuning.trials if not trial.dropped} >= {*ENGINES}
    assert len(exports) == 1
    with sync.open_session(module, **tuning.options) as session:
        assert_serves(session, module)
