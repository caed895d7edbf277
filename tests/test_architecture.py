"""What docs/architecture.md says about the source. `lint-imports` checks the layers."""

import ast
import re
import tomllib
from collections import Counter

from tests.support import ROOT


def test_one_class_has_one_name():
    # The blocking classes are named after those that they wrap.
    paths = [path for path in (ROOT / "pipeactor").rglob("*.py") if path.name != "blocking.py"]
    modules = [ast.parse(path.read_text()) for path in paths]
    names = Counter(n.name for module in modules for n in module.body if type(n) is ast.ClassDef)
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_the_paths_and_the_passes_name_what_their_files_define():
    page = (ROOT / "docs" / "architecture.md").read_text()
    stops = re.findall(r"^\d\. \[`([\w/]+\.py)`\]\S+: `([\w.]+)`", page, re.M)
    passes = re.findall(r"\[`(\w+)`\]\(\.\./pipeactor/([\w/]+\.py)\)", page)
    assert len(stops) == 16 and passes
    for file, name in stops + [each[::-1] for each in passes]:
        for part in name.split("."):
            assert re.search(rf"(class|def) {part}\b", (ROOT / "pipeactor" / file).read_text())


def test_the_table_of_packages_is_the_one_that_imports_follow():
    page = (ROOT / "docs" / "architecture.md").read_text()
    rows = page.partition("| package | job |\n|---|---|\n")[2].partition("\n\n")[0].splitlines()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    assert [" | ".join(re.findall(r"\w+", row.split("|")[1])) for row in rows] == layers
