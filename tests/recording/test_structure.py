"""Rules of the recording package that import-linter cannot state."""

import ast
import graphlib
import re

import pytest

from tests.support import ROOT

SOURCES = {path.relative_to(ROOT): path.read_text(encoding="utf-8") for path in (ROOT / "npu_probe").rglob("*.py")}
RECORDING = {path: text for path, text in SOURCES.items() if path.parts[1] == "recording"}


def test_no_import_circle_not_even_through_late_imports_or_annotations():
    imports = {}
    for path, text in RECORDING.items():
        statements = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
        named = {f"{node.module}.{alias.name}" for node in statements for alias in node.names}
        imports[".".join(path.with_suffix("").parts)] = named | {node.module for node in statements}
    graphlib.TopologicalSorter(imports).prepare()


def test_only_the_recorder_assigns_its_attributes():
    for path, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                assert not ast.unparse(node.value).endswith("recorder"), f"{path}:{node.lineno}"


@pytest.mark.parametrize("pattern", [r"\btorch(\.\w+)*\._[a-zA-Z]", r"\bpatch\((?!owner, attribute, staticmethod)"])
def test_private_names_and_patches_of_torch_are_in_the_shims(pattern):
    """`Probe.trace` patches what the user names."""
    for path, text in SOURCES.items():
        if path.parts[1] in ("recording", "monitoring") and "shims" not in path.parts:
            assert not re.search(pattern, text), path
