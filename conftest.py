"""Notebooks under test write to a scratch folder, so they never reuse or disturb the user's outputs."""

import os
import shutil
import tempfile

import pytest


def pytest_configure(config):
    home = os.environ["GEOREASON_HOME"] = tempfile.mkdtemp(prefix="georeason-")
    config.add_cleanup(lambda: shutil.rmtree(home))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs a file's tests, which share fixtures, and one runs all the notebooks in order."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("notebooks" if item.path.suffix == ".ipynb" else item.path.stem))
