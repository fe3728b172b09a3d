"""The package's imports follow the layers in docs/architecture.md, and make no cycle.

Every import counts: those in functions, under TYPE_CHECKING, in stubs and in Cython.
"""

import graphlib
import re

import pytest
from support.needs import ROOT

IMPORT = re.compile(
    r"^\s*(?:from ([\w.]+) c?import (\([^)]*\)|.*)|c?import ([\w.]+))", re.MULTILINE
)


def imports_of(package):
    """For each module, the package's own modules that it imports."""
    sources = {}
    for path in (ROOT / package).rglob("*"):
        if path.suffix in (".py", ".pyi", ".pyx", ".pxd"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            sources[name] = sources.get(name, "") + path.read_text()

    def imported(text):
        for origin, names, whole in IMPORT.findall(text):
            for name in re.findall(r"(\w+)(?: as \w+)?", names.partition("#")[0]):
                yield f"{origin}.{name}" if f"{origin}.{name}" in sources else origin
            yield whole

    return {name: (sources.keys() - {name}) & set(imported(text)) for name, text in sources.items()}


def documented_layers():
    """The names in each row of the table, from the lowest layer to the highest."""
    section = (ROOT / "docs" / "architecture.md").read_text().split("## Layers")[1]
    cells = re.findall(r"^\| (`.*?) \|", section.split("\n## ")[0], re.MULTILINE)
    return [re.findall(r"`(\w+)[/`.]", cell) for cell in cells]


@pytest.mark.parametrize("package", ["asyncnnfw", "benchmarks"])
def test_there_is_no_import_cycle(package):
    graph = imports_of(package)
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()  # Raises CycleError, which names the modules.


def test_each_layer_imports_only_those_before_it():
    rank = {name: row for row, names in enumerate(documented_layers()) for name in names}

    def layer(module):
        return [*module.split("."), "__init__"][1]

    graph = imports_of("asyncnnfw")
    assert set(map(layer, graph)) == set(rank)
    upward = [
        (module, other)
        for module, others in graph.items()
        for other in others
        if layer(other) != layer(module) and rank[layer(other)] >= rank[layer(module)]
    ]
    assert upward == []


def test_few_files_lie_directly_in_the_package():
    assert sum(path.is_file() for path in (ROOT / "asyncnnfw").iterdir()) <= 12


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("support", set()),
        ("formats", {"support"}),
        ("engines", {"support", "formats"}),
        ("scheduler", {"support", "engines/engine.h", "engines/direct.h"}),
        ("generation", {"support", "scheduler", "engines/engine.h", "engines/direct.h"}),
    ],
)
def test_native_folders_include_only_those_before_them(folder, allowed):
    text = "".join(path.read_text() for path in (ROOT / "csrc" / folder).rglob("*.[ch]*"))
    assert "Python.h" not in text
    for header in re.findall(r'#include "(.*)"', text):
        assert {header, header.split("/")[0]} & {folder, *allowed}, header
