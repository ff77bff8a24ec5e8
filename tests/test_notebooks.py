import ast

import nbformat
import pytest

import georeason as gr
from georeason.ear.method import ear_method, ear_weights
from georeason.geosolver.method import tree_grpo_method
from georeason.remotezero.method import remotezero_method
from georeason.settings import PARAMETERS_CELL, load_settings, project_root


@pytest.mark.parametrize("path", sorted((project_root() / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_ready_for_papermill(path):
    cells = nbformat.read(path, as_version=4).cells
    [parameters] = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    assert parameters.source.startswith(PARAMETERS_CELL + ":")
    assert all(isinstance(line.value, ast.Constant) for line in ast.parse(parameters.source).body)
    assert all(line.count("=") <= 1 for line in parameters.source.splitlines())
    assert not any(cell.get("outputs") for cell in cells)


@pytest.mark.parametrize("profile", ["smoke", "demo", "nwpu", "paper"])
@pytest.mark.parametrize(
    ("notebook", "papers"),
    [("03_ear_grpo", ear_method), ("04_remotezero", remotezero_method), ("05_geoprm_tree_grpo", tree_grpo_method)],
)
def test_an_unedited_notebook_builds_the_papers_method(notebook, papers, profile):
    """Any other would be recorded, and named in the tables, as the user's own."""
    settings = load_settings(profile)
    names = {"gr": gr, "settings": settings, "ear_weights": ear_weights}
    names |= {"experiment": None, "process_verifier": lambda experiment: None}
    for cell in nbformat.read(project_root() / "notebooks" / f"{notebook}.ipynb", as_version=4).cells:
        if cell.source.startswith(("reward = ", "method = ")):
            exec(ast.unparse(ast.parse(cell.source).body[0]), names)
    assert names["method"] == papers(settings)
