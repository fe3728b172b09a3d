"""asyncnnfw beside its peers. `python -m benchmarks --help` lists the rows."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
