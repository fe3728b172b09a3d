"""Memory that must level off, or be given back. Each test measures a process of its own."""

import textwrap

import pytest
from support import onnx_models
from support.adapter import in_new_process
from support.engines import require

PRELUDE = """
import asyncio, gc, os, asyncnnfw
from support import onnx_models
from support.onnx_models import node
from support.crashes import megabytes
gc.disable()
"""


def measured(code):
    done = in_new_process(f"{PRELUDE}{textwrap.dedent(code)}\nasyncio.run(main())")
    return [float(word) for word in done.stdout.split()]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_reloads_do_not_pile_up_and_closing_gives_memory_back(tmp_path, isolation):
    # 40 MB, in pieces that malloc would keep.
    (path := tmp_path / "model.onnx").write_bytes(onnx_models.dense(160, depth=400))
    before, opened, reloaded, closed = measured(
        f"""
        async def main():
            model = {str(path)!r}
            options = dict(batching=False, workers=2, isolation={isolation!r})
            await (await asyncnnfw.open_session(onnx_models.dense(), **options)).aclose()
            print(megabytes())
            async with asyncnnfw.open_session(model, **options) as session:
                print(megabytes())
                for _ in range(4):
                    await session.reload(model)
                print(megabytes())
            print(megabytes())
        """
    )
    assert reloaded < 1.3 * opened
    assert closed - before < (opened - before) / 3


def test_openvino_levels_off_on_random_sizes():
    require("openvino")
    early, late = measured(
        """
        async def main():
            nodes = [node("Conv", f"x{i} w", f"x{i + 1}") for i in range(4)]
            shapes = {"x0": [1, 16, "h", "w"]}, {"x4": [1, 16, None, None]}
            model = onnx_models.build(nodes, *shapes, {"w": np.ones((16, 16, 3, 3), "f")})
            options = {"engine": "openvino", "batching": False, "workers": 1}
            random = np.random.default_rng(0)
            async with asyncnnfw.open_session(model, **options) as session:
                for _ in range(2):
                    for size in random.integers(10, 80, (300, 2)):
                        await session.run(np.zeros((1, 16, *size), "f"))
                    print(megabytes())
        """
    )
    assert late - early < 20
