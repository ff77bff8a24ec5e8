import ast
import re

from georeason.settings import project_root

ROOT = project_root()


def test_a_module_imports_only_from_its_own_row_of_the_layout_and_those_above():
    layout = (ROOT / "docs" / "architecture.md").read_text().partition("## Layout")[2]
    rows = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in layout.splitlines() if line.startswith("| `")]
    level = {name: number for number, names in enumerate(rows) for name in names}
    package = ROOT / "lib" / "georeason"
    paths = [path for path in package.rglob("*.py") if path != package / "__init__.py"]
    owners = {path: path.relative_to(package).parts[0].removesuffix(".py") for path in paths}
    assert set(owners.values()) == set(level)
    for path, owner in owners.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("georeason"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert level[name] <= level[owner], f"{path} imports {name}"
