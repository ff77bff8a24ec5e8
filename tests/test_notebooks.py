import ast

import nbformat
import pytest

from georeason.settings import PARAMETERS_CELL, project_root


@pytest.mark.parametrize("path", sorted((project_root() / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_ready_for_papermill(path):
    cells = nbformat.read(path, as_version=4).cells
    [parameters] = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    assert parameters.source.startswith(PARAMETERS_CELL + ":")
    assert all(isinstance(line.value, ast.Constant) for line in ast.parse(parameters.source).body)
    assert all(line.count("=") <= 1 for line in parameters.source.splitlines())
    assert not any(cell.get("outputs") for cell in cells)
