"""The shape of the source, and the page that is made from it."""

import ast
import graphlib
import runpy
from importlib.util import resolve_name
from types import SimpleNamespace

import pytest
from support import ROOT, release

from autopatch.core.versions import TESTED
from autopatch.lifecycle.catalog import PATCHES

pytestmark = pytest.mark.harmless
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "autopatch").rglob("*.py")
}


def imports_of(module):
    """Inside functions and for annotations too."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{name.name}" if f"{source}.{name.name}" in FILES else source for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_no_files_import_each_other_in_a_circle():
    graph = {module: {other for other in imports_of(module) if other in FILES} for module in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


def test_each_patch_has_the_file_or_folder_of_its_name_which_opens_with_the_four_headings():
    for patch in PATCHES:
        path = FILES[f"autopatch.patches.{patch.folder}.{patch.name.replace('-', '_')}"]
        opening = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8")))
        assert opening.startswith(f"Patch `{patch.name}`")
        assert all(f"\n{heading}: " in opening for heading in ("Upstream", "Patch", "Fallback", "Remove when"))


@pytest.mark.fresh
def test_the_page_of_patches_says_what_is_really_changed():
    tool = SimpleNamespace(**runpy.run_path(ROOT / "docs/make_patches.py"))
    is_newest = all(".".join(map(str, release(library))) == span.last for library, span in TESTED.items())
    seen = tool.observe()
    assert tool.page(tool.on_the_page() | (seen if is_newest else {})) == tool.PAGE.read_text()
    assert seen.keys() <= tool.on_the_page().keys()
