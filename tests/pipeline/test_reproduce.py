"""The whole job, as a user starts it."""

import signal
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest

from georeason.errors import InputError
from georeason.pipeline.notebooks import execute
from georeason.settings import load_settings, project_root


def test_make_survives_a_kill_and_writes_table_2(tmp_path):
    out = tmp_path / "my outputs"
    command = [
        "make",
        "reproduce-table2",
        "PROFILE=smoke",
        f"OUT={out}",
        f"PYTHON={sys.executable}",
        "SET=sft_epochs=40",
    ]
    runs = out / "smoke" / "runs" / "tiny-qwen3-vl"
    first = subprocess.Popen(command, cwd=project_root())
    while first.poll() is None and not list(runs.glob("sft/checkpoints/*/complete")):
        time.sleep(0.02)
    family = psutil.Process(first.pid)
    for process in [family, *family.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert first.wait() == -signal.SIGKILL

    printed = subprocess.run(command, cwd=project_root(), check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "SFT: resuming at step" in printed
    assert "Table 2" in printed
    assert "PROFILE=paper" in printed
    table = pd.read_csv(out / "smoke" / "tables" / "table2.csv")
    assert list(table) == ["backbone", "stage", "sub", "obj", "mean", "ci_low", "ci_high", "n"]
    assert list(table["stage"]) == ["baseline", "sft", "ear"]
    assert "image_blind" in set(pd.read_csv(out / "smoke" / "tables" / "controls.csv")["variant"])
    assert {"03_ear_grpo.ipynb", "run.json", "log.json", "predictions.jsonl", "adapter"} <= {
        path.name for path in (runs / "ear").iterdir()
    }
    assert len(list((out / "smoke" / "figures").glob("*.png"))) == 3


def test_a_misspelt_papermill_parameter_stops_the_notebook(tmp_path):
    with pytest.raises(InputError, match="Unknown parameter 'sead'"):
        execute("01_data_prep", {"out": str(tmp_path), "sead": 1}, load_settings(out=tmp_path), [])
