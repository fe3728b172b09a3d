"""The package's imports follow the layers in docs/architecture.md, and make no cycle.

Every import counts: those in functions, under TYPE_CHECKING, in stubs and in Cython.
"""

import graphlib
import re
from http import HTTPStatus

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


def server_parts_used_by(part):
    """The files and folders of `serve` that one of them imports, directly or through others."""
    graph, prefix = imports_of("asyncnnfw"), "asyncnnfw.serve."
    reached = {name for name in graph if f"{name}.".startswith(f"{prefix}{part}.")}
    assert reached
    while more := set().union(*map(graph.get, reached)) - reached:
        reached |= more
    return {name.split(".")[2] for name in reached if name.startswith(prefix)}


def test_grpc_imports_nothing_of_http():
    assert not server_parts_used_by("_grpc") & {"_http", "_openai"}


@pytest.mark.parametrize("part", ["_codec", "_errors", "_limits", "_repository"])
def test_the_servers_shared_code_knows_no_protocol_and_no_status(part):
    assert not server_parts_used_by(part) & {"_http", "_grpc", "_openai"}
    folder = ROOT / "asyncnnfw" / "serve"
    files = [*folder.glob(f"{part}.py"), *folder.glob(f"{part}/*.py*")]
    text = "".join(path.read_text() for path in files)
    libraries = {(origin or whole).split(".")[0] for origin, _, whole in IMPORT.findall(text)}
    assert not libraries & {"google", "grpc", "http", "httptools", "starlette"}
    numbers = re.findall(r"(?<![\w:])[2-5]\d\d\b", text)  # The end of a slice is no status.
    assert not set(map(int, numbers)) & set(HTTPStatus)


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
