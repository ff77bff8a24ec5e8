"""Sweeps, the stages that their runs share, and comparisons."""

import os
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest
from written_runs import finish, four_examples

from georeason.cli import main
from georeason.data.examples import fingerprint, read_examples, write_records
from georeason.evaluation.metrics import difference
from georeason.pipeline import ear, sweep
from georeason.pipeline.comparison import compare
from georeason.pipeline.data import prepare_data
from georeason.runs.claims import Identity
from georeason.runs.comparing import what_differs
from georeason.runs.folders import Run, run_folder
from georeason.runs.splits import Data
from georeason.runs.stages import stage
from georeason.settings import load_settings
from georeason.settings.sweeps import points, read_sweep
from georeason.support.errors import InputError
from georeason.support.files import write_json

QUICK = "train_examples=4 val_examples=1 test_examples=2 sft_epochs=1 sft_validations=1 grpo_steps=1 grpo_validations=1"


@pytest.fixture
def data(tmp_path):
    return four_examples(tmp_path)


def test_a_sweep_is_a_grid_and_each_point_has_a_folder_of_its_own():
    swept = read_sweep("grpo_beta=0,1e-2 bands='3,2,1', '1'  seed=0,1")
    assert swept == {"grpo_beta": ["0", "1e-2"], "bands": ["3,2,1", "1"], "seed": ["0", "1"]}
    planned = [settings for _, settings in sweep.plans([""], [""], {"variant": "mine"}, swept)]
    assert (planned[0].bands, planned[-1].variant) == ((3, 2, 1), "mine-grpo_beta-1e-2-bands-1")
    assert len({run_folder(settings, "ear") for settings in planned}) == 8
    assert points(read_sweep("")) == [{}]
    assert points(read_sweep("seed=0,1")) == [{"seed": "0"}, {"seed": "1"}]


@pytest.mark.parametrize(
    ("table", "text", "message"),
    [
        ("table2", "1e-5,3e-5", "needs a name"),
        ("table2", "grpo_beta=0", "two values"),
        ("table2", "instruction='a,b", "no closing quotation"),
        ("table2", "grpo_betta=0,1", "Did you mean 'grpo_beta'"),
        ("table2", "grpo_beta=0,-1", "grpo_beta: Input should be"),
        ("all", "grpo_beta=0,1", "Choose its table"),
    ],
)
def test_a_bad_sweep_stops_before_any_work(tmp_path, capsys, table, text, message):
    assert main(["reproduce", table, f"out={tmp_path}", "--sweep", text]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.fixture
def trained(monkeypatch):
    """Each stage that did its work. The notebooks' stages run here, without their kernels."""
    trained = []

    def execute(name, values, settings, stages=()):
        data = prepare_data(settings)
        if name == "02_sft":
            ear.run_baseline(settings, data)
            ear.run_sft(settings, data)
        elif name == "03_ear_grpo":
            ear.run_ear(settings, data, ear.run_sft(settings, data))
        else:
            assert name == "01_data_prep"

    @contextmanager
    def counted(*arguments):
        with stage(*arguments) as run:
            if not run.finished and run.folder.parts[-3] == "runs":
                trained.append(run.folder.name.partition("-")[0])
            yield run

    monkeypatch.setattr(sweep, "execute", execute)
    monkeypatch.setattr("georeason.runs.stages.stage", counted)
    return trained


@pytest.mark.slow
def test_a_sweep_of_three_learning_rates_trains_sft_once_and_ends_in_one_table_and_one_plot(tmp_path, trained):
    command = ["reproduce", "table2", f"out={tmp_path}", *QUICK.split()]
    assert main([*command, "--sweep", "grpo_learning_rate=1e-3,3e-3,1e-2"]) == 0
    assert trained == ["baseline", "sft", "ear", "ear", "ear"]
    [table], [plot] = ((tmp_path / "smoke").glob(pattern) for pattern in ("tables/*.csv", "figures/*.pdf"))
    assert table.stem == plot.stem == "sweep-table2-grpo_learning_rate"
    rows = pd.read_csv(table).query("metric == 'mean'")
    assert list(rows)[:3] == ["run", "grpo_learning_rate", "metric"]
    assert list(rows["grpo_learning_rate"]) == [1e-3, 3e-3, 1e-2]
    assert list(rows["difference_low"].notna()) == [False, True, True]
    assert "0.003 vs 0.001" in (tmp_path / "smoke" / "report.html").read_text()

    trained.clear()  # a setting of SFT shares the baseline alone, and a value that has run shares everything
    assert main([*command, "grpo_learning_rate=1e-3", "--sweep", "sft_epochs=1,2"]) == 0
    assert trained == ["sft", "ear"]
    rows = pd.read_csv(table.with_stem("sweep-table2-sft_epochs")).query("metric == 'mean'")
    assert rows[["sft_epochs", "earlier run"]].to_numpy().tolist() == [[1, "A"], [2, "B"]]


@pytest.mark.parametrize(
    ("table", "swept", "stage"),
    [
        ("remotezero", "zero_padding", "round2"),
        ("geosolver", "drop_penalty", "tree_grpo"),
        ("geosolver", "search_settled", "search"),
    ],
)
def test_a_sweep_compares_the_stage_that_it_changes_and_goes_on_past_a_failure(
    tmp_path, monkeypatch, capsys, table, swept, stage
):
    def execute(name, values, *_):
        if values[swept] == "0.2":
            raise InputError("It diverged.")

    compared = []
    monkeypatch.setattr(sweep, "execute", execute)
    monkeypatch.setattr(sweep, "_write_comparison", lambda runs, *_: compared.extend(run.folder.name for run in runs))
    assert main(["reproduce", table, f"out={tmp_path}", "--sweep", f"{swept}=0.1,0.2,0.3"]) == 1
    assert compared == [f"{stage}-{swept}-0.1", f"{stage}-{swept}-0.3"]
    assert capsys.readouterr().err.endswith(f"Failed: tiny-qwen3-vl {swept}-0.2\n")


def sft(out, variant, rate=1, code="now", **flags):
    """The run, and whether it had to be trained."""
    settings = load_settings(out=out, variant=variant, **flags)
    with stage(run_folder(settings, "sft"), Identity({"rate": rate}, {"loss": code}), settings) as run:
        if working := not run.finished:
            (run.folder / "weights.safetensors").write_bytes(os.urandom(8))
    return run, working


@pytest.mark.parametrize("links", [True, False])
def test_a_shared_run_is_its_twin_and_outlives_it(tmp_path, monkeypatch, links):
    def refuse(*_):
        raise PermissionError

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    (first, _), (second, working) = sft(tmp_path, ""), sft(tmp_path, "mine")
    assert (working, second.key, second.record["shared_with"]) == (False, key := first.key, "sft")
    assert [run.record["settings"]["variant"] for run in (first, second)] == ["", "mine"]
    assert (first.folder / "weights.safetensors").samefile(second.folder / "weights.safetensors") == links
    assert sft(tmp_path, "", rate=2)[1]
    shutil.rmtree(first.folder.parent / "superseded")
    assert second.key == key != first.key


def test_a_run_of_other_code_is_shared_only_if_it_is_kept_and_an_unfinished_one_never(tmp_path):
    first, _ = sft(tmp_path, "", code="old")
    assert sft(tmp_path, "edited", code="edited")[1]
    assert sft(tmp_path, "redone", code="later", keep_stale="all", redo_stale="sft")[1]
    kept, working = sft(tmp_path, "kept", keep_stale="sft")
    assert (working, kept.key, kept.record["kept_despite"], first.code) == (False, first.key, ["loss"], {"loss": "old"})
    (sft(tmp_path, "killed", rate=3)[0].folder / "finished").unlink()
    assert sft(tmp_path, "next", rate=3)[1]


def test_a_comparison_has_what_differs_the_scores_and_paired_intervals(data):
    runs = [finish(data, "ear", n, variant=f"v{n}", grpo_beta=n / 10, lora_rank=8) for n in (1, 3)]
    write_json(runs[1].folder / "log.json", [{"eval_mean": 40.0}, {"loss": 1.0}, {"eval_mean": 30.0}])
    compared = compare(*runs)
    first, second = compared.table.query("metric == 'mean'").to_dict("records")
    assert list(first)[:3] == ["run", "grpo_beta", "metric"]
    assert (first["value"], second["value"], second["grpo_beta"], second["validation"]) == (25, 75, "0.3", 40)
    gain = difference(data.test, runs[1].predictions(), runs[0].predictions())["mean"]
    assert [second[f"difference{end}"] for end in ("", "_low", "_high")] == [50, gain.ci_low, gain.ci_high]
    assert gain.ci_low == 0  # the second is never wrong where the first is right; unpaired, it would lie below
    assert "Mean vs first row" in repr(compared)
    assert list(compare(*runs, metrics=["parse_rate"]).table["value"]) == [25, 75]


def test_runs_on_other_test_examples_are_not_paired(data):
    other = finish(Data(data.path, [], [], data.test[:2], fingerprint(data.test[:2])), "ear", 1, variant="other")
    write_records(other.folder / "examples.jsonl", data.test[:2])
    compared = compare(finish(data, "ear", 1), other)
    rows = compared.table.query("metric == 'mean'")
    assert (list(rows["examples"]), list(rows["value"]), rows["difference"].count()) == (["A", "B"], [25, 50], 0)
    assert "other test set" in repr(compared)


def test_what_differs_covers_methods_code_and_settings_that_a_run_is_too_old_for(data):
    old = finish(data, "ear", 1, code={"loss": "a"})
    write_json(old.folder / "run.json", old.record | {"settings": {"profile": "paper"}})
    new = finish(data, "ear", 1, variant="new", code={"loss": "b"}, grpo_beta=0.5, rewards=["mine"])
    assert what_differs([old, new]) == {"grpo_beta": ["0.0025", "0.5"], "own method": ["A", "B"], "code": ["A", "B"]}
    assert what_differs([finish(data, "sft", 1), new]).keys() == {"own method"}  # GRPO's settings are not SFT's


@pytest.mark.slow
def test_the_command_writes_one_table_and_one_plot_or_says_what_is_wrong(data, tmp_path, capsys):
    a, b = (str(finish(data, name, right).folder) for name, right in (("sft", 1), ("ear", 3)))
    assert main(["compare", a, b, "--out", str(out := tmp_path / "compared")]) == 0
    assert "+50.00" in capsys.readouterr().out
    assert sorted(path.suffix for path in out.iterdir()) == [".csv", ".md", ".pdf", ".png", ".tex"]

    def refusal(*words):
        assert main(["compare", *words, "--out", str(out)]) == 1
        return capsys.readouterr().err

    assert "two different runs" in refusal(a, a)
    assert "is not a run" in refusal(a, str(tmp_path))
    assert "Choose from: sub, obj, mean" in refusal(a, b, "--metrics", "bleu4")
    write_records(path := data.path / "paper" / "data" / "examples.jsonl", read_examples(path)[1:])
    assert "gone or changed" in refusal(a, b)
    (Run(a).folder / "finished").unlink()
    assert "has not finished" in refusal(a, b)


@pytest.mark.slow
def test_a_sweep_of_the_data_compares_runs_whose_data_has_been_set_aside(tmp_path, trained):
    assert main(["reproduce", "table2", f"out={tmp_path}", *QUICK.split(), "--sweep", "train_examples=3,4"]) == 0
    assert trained == ["baseline", "sft", "ear"] * 2
    rows = pd.read_csv(tmp_path / "smoke" / "tables" / "sweep-table2-train_examples.csv").query("metric == 'mean'")
    assert rows[["train_examples", "examples", "n"]].to_numpy().tolist() == [[3, "A", 2], [4, "B", 2]]
