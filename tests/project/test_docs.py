"""The documents' Python snippets run, their links lead somewhere, and the reference is whole."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import try_to_load_from_cache
from support.decoders import write_decoder
from support.needs import ROOT, installed, minilm
from support.npus import need_hexagon
from support.serving import fenced, held_out, run_shell

import asyncnnfw

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
LABELS = held_out()[1].tolist()

# A page's blocks share a namespace, and those with a top-level `await` share a loop.
RUN_BLOCKS = """
import ast, asyncio, inspect, sys
namespace = {"__name__": "__main__"}
with asyncio.Runner() as runner:
    for block in sys.argv[1:]:
        result = eval(compile(block, "<docs>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
        if inspect.iscoroutine(result):
            runner.run(result)
"""


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def need_search_models():
    """Outside CI, the search guide's models are used only if the user has begun to fetch them."""
    for name in "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2":
        if not (os.environ.get("CI") or try_to_load_from_cache(name, "tokenizer.json")):
            pytest.skip(f"not cached: run `hf download {name} tokenizer.json`")
    installed("torch")  # A mirror of the hub may have only their safetensors.


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_snippets_run(page, tmp_path):
    script = RUN_BLOCKS
    if page.name == "accelerators.md":
        need_hexagon()
    if page.name == "models.md":
        for name in "torch", "transformers", "skl2onnx", "keras":
            installed(name)
        minilm("model.safetensors", "sentence-transformers")
        # PyTorch's exporter uses parts of PyTorch that are deprecated.
        script = f"import warnings; warnings.simplefilter('ignore', FutureWarning){script}"
    if page.name == "search.md":
        need_search_models()
    if page.name in ("generation.md", "chat.md"):
        write_decoder(tmp_path / "smollm2", context=4096)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", script, *snippets(page)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr


def test_the_readme_has_a_whole_script():
    (script,) = snippets(ROOT / "README.md")
    printed = subprocess.check_output([sys.executable, "-Pc", script], cwd=ROOT, text=True)
    assert printed == f"{LABELS[:8]}\n"


def test_the_tutorial_ends_in_a_service_that_answers(tmp_path):
    page = ROOT / "docs" / "tutorial.md"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for code in snippets(page):
        (tmp_path / code.split()[1]).write_text(code)  # Its first line is "# NAME".
    commands = "".join(code for _, code in fenced(page.read_text())) + "wait"
    printed = run_shell(commands, tmp_path)
    assert f"batches: {LABELS[:5]}" in printed and f'{{"digit":{LABELS[0]}}}' in printed
    assert re.search(r"'pixels' needs shape .*64", printed)


@pytest.mark.timeout(600)
def test_the_search_guide_ends_in_a_service_that_answers(tmp_path):
    need_search_models()
    page = (ROOT / "docs" / "search.md").read_text()
    (tmp_path / "server.toml").write_text(re.search("```toml(.*?)```", page, re.S)[1])
    steps = (c if kind == "sh" else f"python - <<'END'\n{c}END\n" for kind, c in fenced(page))
    printed = run_shell("".join(steps), tmp_path)
    assert re.search(r'"results":\[\{"index":1,[^]]*"Berlin covers[^]{]*\]', printed)
    assert "2 vectors of 384\nLangChain got 384" in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_has_every_public_name_and_nothing_else_is_public():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in asyncnnfw.__all__ if not re.search(rf"\b{name}\b", reference)] == []
    public = {name for name in dir(asyncnnfw) if not name.startswith("_")}
    assert public - {"nnfw", "serve", "sync"} == set(asyncnnfw.__all__)
