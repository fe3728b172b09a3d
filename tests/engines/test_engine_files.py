"""Model files, good and bad, as each engine meets them.

ASYNCNNFW_TEST_MUTANTS sets how many mutated files each engine is given.
"""

import asyncio
import os
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import onnx_models, tflite_models
from support.adapter import rows
from support.engines import ONNX, each

import asyncnnfw
from asyncnnfw import ModelError

pytestmark = pytest.mark.asyncio

MUTANTS = int(os.environ.get("ASYNCNNFW_TEST_MUTANTS", 24))


async def assert_is_dense(session):
    for count in (1, 5):  # A new shape may make the engine read the model again.
        x = rows(count, 64)
        assert_allclose((await session.run(x))[0], tflite_models.dense_reference(x), atol=1e-4)


@each()
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "truncated|corrupt"),
        (lambda data: data[:8] + b"\xff" * (len(data) - 8), "truncated|corrupt"),
        (lambda data: b"<!DOCTYPE html><title>404</title>", "HTML"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
    ],
    ids=["empty", "truncated", "corrupt", "page", "pointer"],
)
async def test_a_bad_file_is_a_model_error_that_names_the_cause(target, tmp_path, spoil, cause):
    path = tmp_path / f"model.{target.format}"
    path.write_bytes(spoil(target.models.dense()))
    with pytest.raises(ModelError) as caught:
        await target.open(path)
    assert any(word in str(caught.value).replace(str(path), "") for word in cause.split("|"))


@each()
async def test_a_path_that_holds_no_model_is_a_model_error(target, tmp_path):
    with pytest.raises(ModelError, match="No such file"):
        await target.open(tmp_path / f"absent.{target.format}")
    with pytest.raises(ModelError, match="MANIFEST"):
        await target.open(tmp_path)


@each()
async def test_an_odd_name_behind_a_link_is_an_ordinary_file(target, tmp_path):
    (tmp_path / "9f86d081").write_bytes(target.models.dense(64))
    link = tmp_path / "mes modèles" / f"Réseau 1.{target.format.upper()}"
    link.parent.mkdir()
    link.symlink_to("../9f86d081")
    for path in (link, str(link)):
        async with target.open(path) as session:
            await assert_is_dense(session)


@each()
@pytest.mark.parametrize("change", ["overwrite", "truncate", "delete"])
async def test_a_change_to_the_file_after_open_does_no_harm(target, tmp_path, change):
    path = tmp_path / f"model.{target.format}"
    path.write_bytes(target.models.dense(64))
    async with target.open(path, batching=False) as session:
        if change == "delete":
            path.unlink()
        else:
            path.write_bytes(target.models.dense(64, seed=1) if change == "overwrite" else b"")
        await assert_is_dense(session)


@each(ONNX)
async def test_weight_files_are_found_through_the_links_of_a_hugging_face_cache(target, tmp_path):
    blobs = onnx_models.save_apart(onnx_models.dense(64), tmp_path / "blobs").parent
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(blobs / str(number))
    async with target.open(snapshot / "model.onnx") as session:
        await assert_is_dense(session)


@each(ONNX)
async def test_a_weight_file_that_is_short_or_missing_is_named(target, tmp_path):
    path = onnx_models.save_apart(onnx_models.dense(64), tmp_path / "model")
    weights = path.with_name("model.onnx_data")
    os.truncate(weights, 100)
    with pytest.raises(ModelError):
        await target.open(path)
    weights.unlink()
    with pytest.raises(ModelError, match=r"model\.onnx_data"):
        await target.open(path)


@each(ONNX)
async def test_a_model_cannot_name_a_weight_file_outside_its_folder(target, tmp_path):
    path = onnx_models.save_apart(onnx_models.dense(64), tmp_path / "model")
    path.with_name("model.onnx_data").rename(tmp_path / "outside_data")
    path.write_bytes(path.read_bytes().replace(b"model.onnx_data", b"../outside_data"))
    with pytest.raises(ModelError, match="outside_data"):
        await target.open(path)


def mutant(target, seed):
    """One of our models, with a few bytes or words changed."""
    choose, models = random.Random(seed), target.models
    if target.format == "onnx":
        others = [models.embedding, models.nonzero, models.slow]
    else:
        others = [models.gather, models.quantized, models.two_signatures]
    data = bytearray(choose.choice([lambda: models.dense(2), models.fan_out, *others])())
    for _ in range(choose.randint(1, 3)):
        at = choose.randrange(8, len(data) - 4)
        if choose.random() < 0.3 and target.format == "tflite":
            word = choose.choice([0, 1, -1, 255, 2**31 - 1, -(2**31)])
            data[at & ~3 : (at & ~3) + 4] = np.int32(word).tobytes()
        else:
            data[at] = choose.choice([data[at] ^ 1 << choose.randrange(8), choose.randrange(256)])
    return data


@each()
@pytest.mark.timeout(120 + MUTANTS)
async def test_a_mutated_file_opens_or_is_refused(target):
    refused = 0
    for seed in range(MUTANTS):
        print("seed", seed, flush=True)  # Shown with -s, where the process dies.
        try:
            async with asyncio.timeout(60), target.open(mutant(target, seed), workers=2):
                pass
        except (ModelError, asyncnnfw.UnsupportedError):
            refused += 1
    assert 0 < refused < MUTANTS
