"""ONNX's operators on text. Those that work on each element alone are with the numeric ones."""

from asyncnnfw._models.graph import Graph, Node, reads
from asyncnnfw._proof import sizes
from asyncnnfw._proof.follow import Rule, table
from asyncnnfw._proof.operation import Operation
from asyncnnfw._proof.rules import combining, layers
from asyncnnfw._proof.values import Finding, Value


def _normalize(op: Operation) -> Value:
    return layers.sized_by_values(op) if op.attribute("stopwords") else combining.unary(op)


def _split(op: Operation) -> list[Value]:
    x = op.data(0)
    text = f"{op.node} pads each row to the longest of all"
    fault = Finding(text, "split the text before the model", in_shape=True) if x.rows else None
    return [Value((*x.shape, sizes.unknown()), x.rows, fault=fault), Value(x.shape, x.rows)]


def _tokenize(op: Operation) -> Value:
    """It pads each row to the longest of all, which is harmless only if nothing sees that."""
    x = op.data(0)
    if x.rank != 1 or not _is_only_counted(op.around.graph, op.node.outputs[0], op.node):
        return layers.sized_by_values(op)
    return Value((*x.shape, sizes.unknown()), x.rows)


def _is_only_counted(graph: Graph, name: str, tokenizer: Node) -> bool:
    """Whether the tokens reach only vectorizers that have no word for the padding."""

    def ignores_padding(node: Node) -> bool:
        if node.kind in ("Flatten", "Identity"):
            return _is_only_counted(graph, node.outputs[0], tokenizer)
        words = node.attributes.get("pool_strings") if node.kind == "TfIdfVectorizer" else None
        padding = tokenizer.attributes["pad_value"]
        # A batch of nothing but empty texts gets no marks for the start and the end.
        unsteady = [padding, *"\x02\x03" * bool(tokenizer.attributes.get("mark"))]
        return isinstance(words, list) and all(
            isinstance(word, str) and word not in words for word in unsteady
        )

    readers = (node for node in graph.nodes if name in reads(node))
    return name not in graph.outputs and all(map(ignores_padding, readers))


def _count_words(op: Operation) -> Value:
    words = max(op.attribute("ngram_indexes")) + 1
    return combining.reduce(op, op.data(0), [-1], True, words)


RULES: dict[str, Rule] = table(
    ("StringNormalizer", _normalize),
    ("StringSplit", _split),
    ("com.microsoft:Tokenizer", _tokenize),
    ("TfIdfVectorizer", _count_words),
)
