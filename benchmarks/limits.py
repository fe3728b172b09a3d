"""What one costly request takes from a server's other clients."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import heavy_requests as heavy
from support.raw_http import Wire, ask, peak_bytes, post
from support.serving import server

from benchmarks.field import Settings
from benchmarks.harness import Row, WrongResultError

REQUESTS = {
    "39 KB of gzip that holds ten million rows of `[0]`": heavy.gzipped_rows,
    "The shape `[1048576, 0]`, to a pooling model": heavy.empty_rows,
    "A header of 100 MB": heavy.long_header,
    "An input's name of 20 MB": heavy.long_name,
    "300,000 inputs": heavy.many_inputs,
    "50 MB of JSON, and as much in reply": heavy.ordinary_json,
    "64 MB of binary data, and as much in reply": heavy.ordinary_binary,
    "262,144 strings in 64 MB of JSON": heavy.many_strings,
    "16 MiB of text that is not UTF-8, and 100 MB of JSON in reply": heavy.long_string,
    "131,072 rows that each give a map": heavy.many_maps,
    "A million chunks of one byte": heavy.tiny_chunks,
}


def limits(settings: Settings) -> Iterator[Row]:
    """One costly request, while another client sends small ones to the same model"""
    for title, make in REQUESTS.items():
        if settings.wants("limits", make.__name__):
            yield {"Request": title} | measure(make())


def measure(request: bytes) -> Row:
    name = request[:100].split(b"/")[3].decode()
    build, small = heavy.MODELS[name]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        (path := Path(folder, f"{name}.onnx")).write_bytes(build())
        with server(path) as (process, client), Wire(port := client.base_url.port) as other:
            before, longest, began = peak_bytes(process), 0.0, time.monotonic()
            costly = thread.submit(ask, port, request)
            while not costly.done():
                sent = time.monotonic()
                if (answer := other.send(post(name, small)).answer()).status != 200:
                    raise WrongResultError(f"the other client got {answer}")
                longest = max(longest, time.monotonic() - sent)
                time.sleep(0.002)
            return {
                "Status": str(costly.result().status),
                "Time": f"{time.monotonic() - began:.2f} s",
                "The other's longest wait": f"{longest * 1000:.0f} ms",
                "Added memory": f"{(peak_bytes(process) - before) / heavy.MB:.0f} MB",
            }
