"""Rewrites our copy of a model before any engine sees it, so that each gets an ordinary model.

Hidden state becomes inputs and outputs, maps become matrices, and `outputs=` and `input_shapes=`
become a part of the file.
"""

import importlib
from dataclasses import replace

from asyncnnfw._errors import InputError, ModelError, UnsupportedError
from asyncnnfw._models.rewrites.adapting.options import Adapted, changes_tensors
from asyncnnfw._models.source import ModelSource, mapped, private_copy
from asyncnnfw._options import Options


def adapt(source: ModelSource, options: Options) -> ModelSource:
    kind = source.file_kind
    if kind not in ("onnx", "tflite", "ir"):
        if changes_tensors(options):
            raise UnsupportedError(
                f"outputs= and input_shapes= need an ONNX, TFLite or IR file, and {source.label} "
                f"is {kind}; open the file that it was made from"
            )
        return source
    # Each is imported only for its own format, because TFLite's schema is slow to load.
    module = importlib.import_module(f"{__package__}.{kind}")
    try:
        adapted: Adapted = module.adapt(mapped(source.blob), mapped(source.weights), options)
    except (InputError, UnsupportedError, MemoryError):
        raise
    except Exception as error:  # A damaged file raises errors of a dozen unrelated types.
        if changes_tensors(options):
            raise ModelError(f"cannot read the graph of {source.label}: {error!r:.200}") from None
        return source  # The engine says what is wrong. It never runs a model with hidden state.
    if adapted.file is None:
        return replace(source, interface=adapted.interface)
    return replace(source, blob=private_copy([adapted.file], kind), interface=adapted.interface)
