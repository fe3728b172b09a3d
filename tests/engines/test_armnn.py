"""Arm NN's own limits. The contract suite has the rest."""

import platform

import numpy as np
import pytest
from support import tflite_models
from support.adapter import in_new_process, rows
from support.engines import EngineAndFormat, require
from support.needs import missing
from support.pools import outcomes

import asyncnnfw
from asyncnnfw import InputError, ModelError, UnsupportedError
from asyncnnfw._engines import armnn
from asyncnnfw._options import Device

open_session = EngineAndFormat("armnn", "tflite").open


@pytest.mark.asyncio
async def test_a_dynamic_dimension_is_declared_as_the_one_size_that_runs():
    options = {"engine_options": {"backend": "CpuRef"}}
    async with open_session(tflite_models.add((None, None)), **options) as session:
        assert session.inputs[0].shape == (1, 1)
        (y,) = await session.run([rows(3, 1), rows(3, 1)])
        assert np.array_equal(y, 2 * rows(3, 1))
        with pytest.raises(InputError, match="needs shape"):
            await session.run([rows(1, 2), rows(1, 2)])


@pytest.mark.asyncio
async def test_this_cpus_best_backend_serves_several_workers_with_no_other_behind_it():
    require("armnn")
    backend = "CpuAcc" if platform.machine() == "aarch64" else "CpuRef"
    if backend not in armnn.ENGINE.describe(Device("cpu")):
        missing(f"Arm NN's backend {backend} is not installed")
    requests, model = rows(64, 128)[:, None], tflite_models.dense(128, batch=1)
    async with open_session(model, workers=3, engine_options={"backend": backend}) as session:
        for x, (y,) in zip(requests, await outcomes(session, requests), strict=True):
            assert np.allclose(y, tflite_models.dense_reference(x), atol=1e-4)


@pytest.mark.asyncio
async def test_a_second_signature_is_refused_and_not_replaced_by_the_first():
    with pytest.raises(ModelError, match=r"subgraph|first signature"):
        await open_session(tflite_models.two_signatures(), signature="add")


@pytest.mark.asyncio
async def test_the_gpu_takes_no_cpu_backend():
    with pytest.raises(InputError, match="GpuAcc"):
        await open_session(tflite_models.add(), device="gpu", engine_options={"backend": "CpuRef"})


@pytest.mark.asyncio
async def test_an_adapter_that_cannot_load_is_unsupported(monkeypatch, tmp_path):
    monkeypatch.setattr(armnn.ArmNn, "locate", lambda _: tmp_path / "gone.so")
    with pytest.raises(UnsupportedError, match="cannot load"):
        await asyncnnfw.open_session(tflite_models.add(), engine="armnn")
    assert not any(d.usable for d in asyncnnfw.devices() if d.engine == "armnn")


def test_its_library_is_not_loaded_until_it_is_asked_for():
    require("armnn")
    in_new_process("""
        def loaded():
            with open("/proc/self/maps") as maps:
                return "libarmnn" in maps.read()

        assert not loaded()
        engine_named("armnn").describe(Device("cpu"))
        assert loaded()
    """)
