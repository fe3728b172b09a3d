"""A session's private copy of its model, and the ways of giving it to onert."""

import json
import os
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from asyncnnfw._engines.base import Device
from asyncnnfw._engines.onert import ENGINE
from asyncnnfw._engines.preflight import Crash, Preflight
from asyncnnfw._engines.selection import claim
from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._graphs.blob import Blob
from asyncnnfw._graphs.source import ModelLike, read_model, remove_folder
from asyncnnfw._tensors import made_up
from asyncnnfw._tensors.lists import list_tensors
from asyncnnfw.nnfw._binding import Graph, Native, open_library


class Model:
    """Making one blocks, as do `check` and `open`."""

    def __init__(self, model: ModelLike, preflight: bool) -> None:
        self.source = source = read_model(model)
        if source.format not in ENGINE.formats:
            raise ModelError(f"{source.label} is {source.format}; onert reads TFLite and circle")
        self.library = ENGINE.locate()
        claim(ENGINE)
        self.is_1_31 = open_library(self.library) >= (1, 31)
        self._preflight = preflight
        self._package = source.path if source.format == "nnpackage" else ""
        self._blobs: dict[str, Blob] = {}  # By signature, once it has been checked.

    def needs_1_31(self, feature: str, fault: str = "lacks") -> None:
        if not self.is_1_31:
            raise UnsupportedError(
                f"onert 0.1.0 (runtime 1.30) {fault} {feature}; "
                "install 'onert==0.2.0.dev250922' (runtime 1.31)"
            )

    def graph(self, signature: str = "") -> Graph:
        return Graph(self.source.blob, self._package, signature)

    def check(self, graph: Graph) -> Blob:
        """The file with this graph first, which a trial process has survived."""
        if graph.signature not in self._blobs:
            if self._preflight:
                self._try_elsewhere(graph)
            self._blobs[graph.signature] = graph.moved_first()
        return self._blobs[graph.signature]

    def open(self, graph: Graph, before_load: Callable[[Native], None], by_path: bool) -> Native:
        """A new nnfw session. One that is not loaded `by_path` borrows the weights."""
        blob = self.check(graph)
        native = Native(blob)
        before_load(native)
        if graph.is_chained or graph.is_opaque:
            native.load_model_from_file(os.fsencode(self._package))
        elif by_path:
            file = self._link(blob)
            # onert gives a model its custom kernels only in a package, and signatures only outside.
            native.load_model_from_file(bytes(file.parent if graph.custom_operators else file))
        else:
            native.load_circle_from_buffer()
        return native

    @cached_property
    def folder(self) -> Path:
        """For files of our own. It lasts as long as this object."""
        folder = tempfile.mkdtemp(prefix="asyncnnfw-")
        weakref.finalize(self, remove_folder, folder, os.getpid())
        return Path(folder)

    def _link(self, blob: Blob) -> Path:
        kind = "circle" if os.pread(blob.fileno(), 4, 4) == b"CIR0" else "tflite"
        try:
            file = self.folder / str(blob.fileno()) / f"model.{kind}"
            if not file.exists():
                (file.parent / "metadata").mkdir(parents=True, exist_ok=True)
                manifest = {"models": [file.name], "model-types": [kind]}
                (file.parent / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
                file.symlink_to(f"/dev/fd/{blob.fileno()}")
        except OSError as error:
            raise ModelError(f"cannot give onert the model: {error}; set TMPDIR") from error
        return file

    def _try_elsewhere(self, graph: Graph) -> None:
        settings = ENGINE.settings(Device("cpu"), {})
        inputs = list_tensors("input", graph.inputs).infos
        with Preflight(ENGINE.name, self.source, settings, signature=graph.signature) as child:
            if graph.is_opaque or graph.custom_operators or made_up.too_large(inputs):
                return
            try:
                child.run([np.ones(made_up.shape_of(info, 0), info.dtype) for info in inputs])
            except Crash as crash:
                if not crash.timed_out:
                    raise ModelError(str(crash)) from None
