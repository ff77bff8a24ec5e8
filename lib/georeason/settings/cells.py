"""Settings from a notebook's parameters cell."""

import ast
from collections.abc import Mapping
from typing import Any

from georeason.settings.combined import Settings
from georeason.settings.loading import load_settings
from georeason.support.errors import InputError

PARAMETERS_CELL = "# Parameters"  # the notebooks' own cell has it with a colon, and papermill's injected one without
SMOKE = (
    "The smoke profile runs every step in seconds, on a tiny random model, so expect scores of zero and gibberish.\n"
    'For a model that learns, set profile = "demo" in the first cell.'
)


def notebook_settings(namespace: Mapping[str, Any]) -> Settings:
    """From the parameters cell as it last ran, and the one that papermill injects, given `globals()`.

    Papermill only warns about a misspelt name, so the names are read from those cells and checked here.
    """
    names: set[str] = set()
    for cell in reversed(namespace["In"]):
        lines, statements = [line.strip() for line in cell.splitlines()], _statements(cell)
        nodes = (node for statement in statements for node in ast.walk(statement))
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        has_comment = any(line.startswith(f"{PARAMETERS_CELL}:") for line in lines)
        lost_comment = assigned > {"profile"} and all(isinstance(statement, ast.Assign) for statement in statements)
        if lines[:1] == [PARAMETERS_CELL]:
            names |= assigned
        elif has_comment and not statements:
            break  # it did not run
        elif has_comment or lost_comment:  # the notebook's own; any before it are stale
            settings = load_settings(**{name: namespace[name] for name in names | assigned if name in namespace})
            if settings.profile == "smoke":
                print(SMOKE)
            return settings
    raise InputError(f"Run the parameters cell first. It has the comment '{PARAMETERS_CELL}: ...'.")


def _statements(cell: str) -> list[ast.stmt]:
    try:
        return ast.parse(cell).body
    except SyntaxError:
        return []
