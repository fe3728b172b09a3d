import re
import subprocess
import sys

from support.needs import ROOT


def test_the_demo_classifies_digits_in_batches():
    script = ROOT / "examples" / "digits" / "demo.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    figures = dict(re.findall(r"^(.+): +([\d.]+)", done.stdout, re.MULTILINE))
    assert figures.keys() == {"accuracy", "requests/s", "mean batch size"}
    assert float(figures["accuracy"]) == 97.5
    assert float(figures["mean batch size"]) > 1
