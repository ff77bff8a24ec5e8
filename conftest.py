"""Notebooks under test write to a scratch folder, so they never reuse or disturb the user's outputs."""

import os
import shutil
import tempfile


def pytest_configure(config):
    home = os.environ["GEOREASON_HOME"] = tempfile.mkdtemp(prefix="georeason-")
    config.add_cleanup(lambda: shutil.rmtree(home))
