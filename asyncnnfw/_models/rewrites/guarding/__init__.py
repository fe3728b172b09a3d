"""Makes an index that is out of range fail its request, on an engine that would take any.

Indices that are an input's own values are checked before the run. Those that the graph computes get
a guard in our copy of it. csrc/engines/indices.cc does the checking and reads the guards' count.
"""

import importlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from asyncnnfw._models.blob import Blob, check_tflite
from asyncnnfw._models.readers import package_members, read_graph, read_manifest, read_tflite
from asyncnnfw._models.rewrites.guarding.inputs import branch_inputs, inputs_that_spread_emptiness
from asyncnnfw._models.rewrites.guarding.lookups import Lookups, find_lookups
from asyncnnfw._models.source import ModelSource, mapped

_WRITERS = {b"TFL3": "tflite", b"CIR0": None, b"ORTM": None}


def guard(
    source: ModelSource, signature: str, *, rewrite: bool, from_end: bool, refuse_empty: bool
) -> ModelSource:
    """Without `from_end`, no input's index may count from the end, whatever its operator allows.

    With `refuse_empty`, an empty input may only give empty results.
    """
    members = package_members(source)
    if all(member.suffix == ".tvn" for member in members or [Path()]):
        return source  # It is compiled, and has no graph.
    try:
        if len(members) > 1:
            return replace(source, unguarded=_unguarded_in_chain(source, members))
        if source.format not in ("onnx", "ir"):
            check_tflite(source.blob, signature)
        model = read_graph(source, signature)
        lookups, branching = find_lookups(model), branch_inputs(model.main)
    except MemoryError:
        raise
    except Exception:  # If the file is damaged, the engine says how.
        return replace(source, unguarded="a graph that cannot be read")
    checks = (use._replace(from_end=use.from_end and from_end) for use in lookups.of_inputs)
    settings = {"index_inputs": " ".join(str(int(n)) for use in dict.fromkeys(checks) for n in use)}
    settings["branch_inputs"] = " ".join(map(str, branching))
    if refuse_empty:
        settings["not_empty"] = " ".join(map(str, inputs_that_spread_emptiness(model.main)))
    kind = _WRITERS.get(bytes(mapped(source.blob)[4:8]), source.format)
    if lookups.computed and rewrite and kind:
        writer = importlib.import_module(f"{__package__}.{kind}").Writer(lookups.computed)
        with suppress(Exception):  # As above, or the file is too large to rewrite.
            source = writer.rewrite(source, model, signature)
            guarded = [str(node) for node in lookups.computed if node not in writer.unguarded]
            settings["index_guard"] = " or ".join(guarded[:3] + ["another"] * (len(guarded) > 3))
            lookups = replace(lookups, computed=writer.unguarded)
    return replace(source, settings=settings, unguarded=_first_exposed(lookups))


def _first_exposed(lookups: Lookups) -> str | None:
    """Requests with an empty table share a batch only with each other, so they expose nobody."""
    exposed = (node for node, own in lookups.computed.items() if not all(e.at_an_end for e in own))
    return next(map(str, exposed), None)


def _unguarded_in_chain(source: ModelSource, members: list[Path]) -> str | None:
    """onert's adapter checks the package's own inputs, and not what one model gives the next."""
    given = read_manifest(source)["pkg-inputs"]
    for number, member in enumerate(members):
        if member.suffix != ".tvn":
            check_tflite(blob := Blob(member.read_bytes()), "")
            model = read_tflite(mapped(blob), "")
            inputs = enumerate(model.main.inputs)
            model.main.inputs = [name for i, name in inputs if f"{number}:0:{i}" in given]
            if node := _first_exposed(find_lookups(model)):
                return node
    return None
