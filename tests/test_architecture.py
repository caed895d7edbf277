"""What docs/architecture.md says about the source. `lint-imports` checks the layers."""

import ast
import re
from collections import Counter

from tests.support import ROOT


def test_one_class_has_one_name():
    # The blocking classes are named after those that they wrap.
    paths = [path for path in (ROOT / "pipeactor").rglob("*.py") if path.name != "blocking.py"]
    modules = [ast.parse(path.read_text()) for path in paths]
    names = Counter(n.name for module in modules for n in module.body if type(n) is ast.ClassDef)
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_the_path_of_a_microbatch_names_what_its_files_define():
    page = (ROOT / "docs" / "architecture.md").read_text()
    stops = re.findall(r"^\d\. \[`([\w/]+\.py)`\]\S+: `([\w.]+)`", page, re.M)
    assert 1 < len(stops) <= 8
    for file, name in stops:
        for part in name.split("."):
            assert re.search(rf"(class|def) {part}\b", (ROOT / "pipeactor" / file).read_text())
