"""The whole job, as a user starts it."""

import signal
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest
from transformers import BertConfig

from georeason.cli import main
from georeason.pipeline.notebooks import execute
from georeason.settings import load_settings, project_root
from georeason.support.errors import InputError

pytestmark = pytest.mark.slow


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
    assert "\nTable 2" in printed
    assert "\n| tiny-qwen3-vl" in printed
    assert "PROFILE=paper" in printed
    table = pd.read_csv(out / "smoke" / "tables" / "table2.csv")
    assert list(table) == ["backbone", "stage", "sub", "obj", "mean", "ci_low", "ci_high", "n"]
    assert list(table["stage"]) == ["baseline", "sft", "ear"]
    assert "image_blind" in set(pd.read_csv(out / "smoke" / "tables" / "controls.csv")["variant"])
    assert {"03_ear_grpo.ipynb", "run.json", "log.json", "predictions.jsonl", "adapter"} <= {
        path.name for path in (runs / "ear").iterdir()
    }
    assert len(list((out / "smoke" / "figures").glob("*.png"))) == 4


def test_a_sweep_goes_on_past_a_failure_and_skips_what_is_finished(notebooks_in_process, tmp_path, capsys):
    BertConfig().save_pretrained(tmp_path / "broken")
    settings = ["profile=smoke", f"out={tmp_path}", "sft_epochs=1", "grpo_steps=1"]
    assert main(["reproduce", "table2", *settings, "--backbones", f"{tmp_path / 'broken'} llava-1.5-7b"]) == 1
    assert capsys.readouterr().err.endswith("Failed: broken\n")
    table = pd.read_csv(tmp_path / "smoke" / "tables" / "table2.csv")
    assert table.groupby("backbone")["mean"].count().to_dict() == {"broken": 0, "llava-1.5-7b": 3}
    assert "missing" in (tmp_path / "smoke" / "tables" / "table2.md").read_text()
    assert not (tmp_path / "smoke" / "tables" / "reported.csv").exists()  # a stand-in is not the paper's model

    assert main(["reproduce", "table3", *settings, "--backbones", "llava-1.5-7b"]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("== 02_sft"), printed.count("== 03_ear_grpo")) == (0, 1)
    table = pd.read_csv(tmp_path / "smoke" / "tables" / "table3.csv").dropna()
    assert set(table["variant"]) == {f"{name}/llava-1.5-7b" for name in ("sft", "grpo_only", "ear")}


def test_a_misspelt_papermill_parameter_stops_the_notebook(tmp_path):
    with pytest.raises(InputError, match="Unknown parameter 'sead'"):
        execute("01_data_prep", {"out": str(tmp_path), "sead": 1}, load_settings(out=tmp_path), [])
