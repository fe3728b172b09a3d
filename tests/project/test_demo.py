import re
import subprocess
import sys

from support.needs import ROOT
from support.npus import need_hexagon


def test_the_demo_classifies_digits_in_batches():
    script = ROOT / "examples" / "digits" / "demo.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    figures = dict(re.findall(r"^(.+): +([\d.]+)", done.stdout, re.MULTILINE))
    assert figures.keys() == {"accuracy", "requests/s", "mean batch size"}
    assert float(figures["accuracy"]) == 97.5
    assert float(figures["mean batch size"]) > 1


def test_the_switch_to_the_npu_loses_no_request():
    need_hexagon()
    command = [sys.executable, ROOT / "examples" / "digits" / "switch_to_npu.py", "--simulator"]
    printed = subprocess.check_output(command, text=True)
    figures = {k: float(v) for k, v in re.findall(r"^(\w.+): +([\d.]+)", printed, re.MULTILINE)}
    assert figures["accuracy in int8, on the NPU"] > 95
    on_cpu, on_npu = figures["answered by the CPU"], figures["answered by the NPU"]
    assert on_npu >= 300 and on_cpu + on_npu == figures["requests sent"]
