"""Adapts OpenVINO IR. OpenVINO infers every shape again as it reads the file."""

from xml.etree import ElementTree

from asyncnnfw._models.rewrites.adapting.ir_file import EditedNet, Layer, attributes, sizes_of
from asyncnnfw._models.rewrites.adapting.ir_state import expose_state
from asyncnnfw._models.rewrites.adapting.wishes import Adapted, Wishes
from asyncnnfw._tensors.interface import Interface


def adapt(file: memoryview, weights: memoryview, wishes: Wishes) -> Adapted:
    text = bytes(file)
    if not wishes and b'type="Assign"' not in text:
        return Adapted(None, Interface())
    net = EditedNet(ElementTree.fromstring(text))
    parameters, results = net.of_kind("Parameter"), net.of_kind("Result")

    def names(kind: str, layers: list[Layer]) -> list[list[str]]:
        return [net.names(layer) or [f"{kind}{i}"] for i, layer in enumerate(layers)]

    chosen = wishes.chosen_outputs(names("output", results))
    declared = [sizes_of(attributes(layer)["shape"]) for layer in parameters]
    new = wishes.new_shapes(names("input", parameters), declared)
    for i, shape in new.shapes.items():
        attributes(parameters[i])["shape"] = ",".join("?" if n is None else str(n) for n in shape)
    for i, result in enumerate(results):
        if i not in chosen:
            net.disconnect(result)
        net.layers.remove(result)
    net.layers.extend(results[i] for i in chosen)
    state = expose_state(net, weights)
    return Adapted(ElementTree.tostring(net.root), Interface(state, bounds=new.bounds))
