"""Text tensors, and the dicts of a ZipMap."""

import asyncio

import numpy as np
import onnxruntime
import pytest
from support import ml_models, onnx_models
from support.ml_models import assert_same, shout
from support.onnx_models import node

from asyncnnfw import BatchPolicy, InferenceError, InputError, TensorInfo, open_session

pytestmark = pytest.mark.asyncio
each_isolation = pytest.mark.parametrize("isolation", ["thread", "process"])
ODD = ["", "a\0b\0", "Köln 東京 🙂", "\udcff is not UTF-8", "long " * 30_000, " "]


@each_isolation
async def test_each_caller_gets_its_own_text_back_whatever_it_holds(isolation):
    requests = [
        np.array([[f"{i}.{row}", ODD[(i + row) % len(ODD)]] for row in range(rows)], object)
        for i, rows in enumerate([1, 2, 1, 19, 1, 1] * 8)
    ]
    policy = BatchPolicy(max_size=8, max_delay=0.05)
    async with open_session(shout(), batching=policy, isolation=isolation) as session:
        assert session.inputs == (TensorInfo(name="x", shape=(None, 2), dtype="BYTES"),)
        assert session.batching.evidence == "proved"
        results = await asyncio.gather(*map(session.run, requests))
        assert session.stats().mean_batch_size > 2
        (nothing,) = await session.run(np.empty((0, 2), object))
    assert nothing.shape == (0, 2)
    for request, (result,) in zip(requests, results, strict=True):
        np.testing.assert_array_equal(result, request + np.array("!", object), strict=True)


async def test_text_comes_in_any_usual_form():
    words = np.array([["é", "b"]])
    forms = [words, words.astype(object), np.char.encode(words), [words.tolist()]]
    forms += [np.array([["é", "x", "b"]], object)[:, ::2], {"x": [["é".encode(), "b"]]}]
    async with open_session(shout()) as session:
        for form in forms:
            assert (await session.run(form))[0].tolist() == [["é!", "b!"]]
    async with open_session(shout(())) as session:
        assert (await session.run("one"))[0].item() == "one!"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.float32([[1, 2]]), "needs text, got float32"),
        (np.array([["a", None]]), "holds the NoneType None; fill any missing"),
        ([[["a", 3]]], "holds the int 3"),
        (np.array([["a", "\ud800"]], object), "needs valid text"),
        (np.array(["a", "b"]), "add a batch axis"),
        (np.array([["a" * 600, "b" * 600]], object), "more than max_queue_bytes"),
        (np.broadcast_to(np.array("a", object), (2**40, 2)), "more than max_queue_bytes"),
    ],
)
async def test_what_is_not_text_is_refused(value, message):
    async with open_session(shout(), max_queue_bytes=1000) as session:
        with pytest.raises(InputError, match=message):
            await session.run(value)
        assert (await session.run([[["a", "b"]]]))[0].tolist() == [["a!", "b!"]]


async def test_a_streams_source_may_refill_one_array_of_text():
    def source():
        buffer = np.empty((1, 2), object)
        for i in range(200):
            buffer[:] = f"word {i}" * 9
            yield buffer

    async with open_session(shout()) as session, session.stream(source()) as results:
        got = [outputs[0][0, 1] async for outputs in results]
    assert got == [f"word {i}" * 9 + "!" for i in range(200)]


async def test_text_outlives_the_callers_that_leave_a_batch():
    async def call(session, i):
        return await session.run(
            np.full((1, 2), f"{i}" * 5000, object), timeout=i % 3 * 1e-3 or None
        )

    async with open_session(shout()) as session:
        results = await asyncio.gather(
            *(call(session, i) for i in range(900)), return_exceptions=True
        )
    for i, result in enumerate(results):
        assert (i % 3 and isinstance(result, TimeoutError)) or result[0][
            0, 0
        ] == f"{i}" * 5000 + "!"


async def test_only_requests_with_equal_shared_text_meet_in_a_batch():
    text = (str, ["n"])
    model = ml_models.build(
        [node("StringConcat", "x end", "y")], {"x": text, "end": (str, [])}, {"y": text}
    )
    requests = [[[f"{i}"], "?!"[i % 2]] for i in range(40)]
    policy = BatchPolicy(max_size=8, max_delay=0.05)
    async with open_session(model, batching=policy) as session:
        results = await asyncio.gather(*map(session.run, requests))
        assert session.stats().mean_batch_size > 1
    assert [y.item() for (y,) in results] == [x + end for (x,), end in requests]


async def test_text_is_carried_as_state():
    text = (str, [1])
    model = ml_models.build(
        [node("StringConcat", "past x", "y")], {"x": text, "past": text}, {"y": text}
    )
    async with open_session(model, state={"y": "past"}) as session, session.sequence() as sequence:
        assert [(await sequence.run(np.array([c])))[0].item() for c in "abc"] == ["a", "ab", "abc"]


async def test_splitting_text_to_the_longest_of_all_the_rows_does_not_batch():
    outputs = {"y": (str, ["n", "words"]), "count": (np.int64, ["n"])}
    model = ml_models.build([node("StringSplit", "x", "y count")], {"x": (str, ["n"])}, outputs)
    async with open_session(model) as session:
        assert "StringSplit" in session.batching.reason
    async with open_session(model, outputs=["count"]) as session:
        assert session.batching.evidence == "proved"


@pytest.mark.parametrize(
    ("words", "outputs", "proved"),
    [(["a", "b"], ["counts"], True), (["a", "#"], ["counts"], False), (["a", "b"], None, False)],
)
async def test_a_tokenizer_batches_only_if_nothing_sees_its_padding(words, outputs, proved):
    options = {"mark": 0, "mincharnum": 1, "pad_value": "#", "separators": [" "]}
    grams = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "mode": "TF"}
    grams |= {"ngram_counts": [0], "ngram_indexes": [0, 1], "pool_strings": words}
    nodes = [node("Tokenizer", "x", "tokens", domain="com.microsoft", **options)]
    nodes.append(node("TfIdfVectorizer", "tokens", "counts", **grams))
    both = {"counts": ["n", 2], "tokens": (str, ["n", "length"])}
    model = ml_models.build(nodes, {"x": (str, ["n"])}, both, domains=["com.microsoft"])
    async with open_session(model, outputs=outputs) as session:
        assert session.batching.evidence == ("proved" if proved else None)
        results = await asyncio.gather(*(session.run([["a " * n]]) for n in range(1, 30)))
    assert [result["counts"].tolist() for result in results] == [[[n, 0]] for n in range(1, 30)]


@each_isolation
@pytest.mark.parametrize("labels", [("yes", "no", "maybe"), (7, -1)])
async def test_a_zip_map_gives_a_dict_for_each_row_and_batches(labels, isolation):
    model, requests = ml_models.classifier(labels), ml_models.people(60)
    stock = onnxruntime.InferenceSession(model)
    unknown = requests[0] | {"city": np.array([["Atlantis"]])}
    async with open_session(model, isolation=isolation) as session:
        assert session.outputs[1] == TensorInfo(name="scores", shape=(None,), dtype=object)
        assert session.batching.evidence == "proved"
        calls = map(session.run, [unknown, *requests])
        failed, *results = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(failed, InferenceError)
    for request, outputs in zip(requests, results, strict=True):
        assert_same(outputs, stock.run(None, request))


async def test_examples_may_hold_text_for_a_model_that_must_be_tested():
    model = ml_models.build(
        [node("StringNormalizer", "x", "y", case_change_action="UPPER", locale="C")],
        {"x": (str, ["n"])},
        {"y": (str, ["n"])},
    )
    async with open_session(model, examples=[[["one", "two"]]]) as session:
        assert session.batching.enabled
        assert (await session.run([["a", "b"]]))[0].tolist() == ["A", "B"]
    async with open_session(onnx_models.string_input(), batching=False) as session:
        assert (await session.run([["a"]]))[0].tolist() == ["a"]
