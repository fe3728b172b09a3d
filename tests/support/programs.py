"""Runs a test's code in a fresh interpreter."""

import subprocess
import sys
import textwrap
from pathlib import Path


def run_program(source, *arguments):
    tests = str(Path(__file__).parents[1])
    prelude = f"""
        import asyncio, os, sys
        sys.path.append({tests!r})
        import numpy as np, asyncnnfw
        from support import onnx_models, tflite_models
        from support.pools import *
    """
    program = textwrap.dedent(prelude) + textwrap.dedent(source)
    command = [sys.executable, "-P", "-c", program, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout
