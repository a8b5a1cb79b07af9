"""Each package imports only from those above it in the table of docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "fastrater"


def read_layer_indices():
    """Return each package's row index in the table."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = re.search(r"^\| part of .*?\n\n", page, re.M | re.S)[0].splitlines()[2:-1]
    return {
        name: layer for layer, line in enumerate(table) for name in re.findall(r"`(\w+)(?:/|\.py)`", line.split("|")[1])
    }


def iterate_imports(path):
    """Yield the dotted name of everything that the file imports, at any nesting level."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_table_lists_every_package():
    parts = {path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")}
    assert set(read_layer_indices()) == parts - {"__init__", "__main__"}


def test_imports_follow_layer_order():
    layer = read_layer_indices()
    violations = []
    for path in PACKAGE.rglob("*.py"):
        importer = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for name in iterate_imports(path) if importer in layer else ():
            package, part, *_ = *name.split("."), ""
            # The package itself gathers every part, so only the command line may use it.
            if package == "fastrater" and part != importer and layer.get(part, layer["cli"] - 0.5) >= layer[importer]:
                violations.append((str(path.relative_to(ROOT)), name))
    assert not violations


def test_kernels_import_nothing_from_the_facade():
    names = {name.split(".")[0] for path in (ROOT / "kernels").rglob("*.py") for name in iterate_imports(path)}
    assert "numba" in names and not names & {"fastrater", "kernels"}
