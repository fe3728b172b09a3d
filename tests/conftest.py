import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

pytest_plugins = ["support.spans"]


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests leave the user's cache of exports alone."""
    os.environ["ASYNCNNFW_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(
    params=[("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})],
    ids=["asyncio", "uvloop", "trio"],
)
def anyio_backend(request):
    """Tests marked `anyio` run on all three loops; those marked `asyncio` on the plain one."""
    return request.param
