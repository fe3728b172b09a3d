"""The default number of workers follows the CPUs that the process may really use."""

import os

import pytest
from support import tflite_models

from asyncnnfw import open_session
from asyncnnfw._runtime.cpus import usable_cpus

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "350000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/abc\n2:memory:/", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("3:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_a_quota_on_a_64_core_host(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == expected


@pytest.mark.asyncio
@pytest.mark.parametrize(("threads", "expected"), [(None, (4, 1)), (2, (2, 2)), (3, (1, 3))])
async def test_workers_times_threads_fits_the_cpus(monkeypatch, threads, expected):
    for module in "devices", "open":
        monkeypatch.setattr(f"asyncnnfw._opening.{module}.usable_cpus", lambda: 4)
    async with open_session(tflite_models.dense(), threads=threads) as session:
        cpu = session.stats().devices["cpu"]
    assert (cpu.workers, cpu.threads) == expected
