"""asyncnnfw beside its peers. `python -m benchmarks --help` lists the rows."""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# The tests' `support` package finds the corpus and builds models.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
