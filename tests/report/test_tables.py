"""Tables from runs whose predictions are written here, so that every figure can be worked out."""

import shutil

import pandas as pd
import pytest
from written_runs import finish, four_examples

from georeason.ear.results import STAGES, finished_runs
from georeason.ear.statistics import example_facts, table1_forms
from georeason.evaluation.tables import write_table
from georeason.geosolver.report.alignment import seed_runs
from georeason.pipeline.report import write_page, write_tables
from georeason.remotezero.tables import ablations
from georeason.runs.folders import run_folder
from georeason.settings import load_settings
from georeason.settings.loading import ablation_values
from georeason.support.files import write_json


@pytest.fixture
def data(tmp_path):
    return four_examples(tmp_path)


def tables(data):
    settings = load_settings("paper", out=data.path)
    return {
        name: pd.read_csv(settings.folder / "tables" / f"{name}.csv")
        for name in write_tables(settings, finished_runs(settings, data), data)
    }


@pytest.mark.slow
def test_ours_stand_beside_the_reported_and_a_missing_cell_is_missing(data):
    sft = finish(data, "sft", 2).key
    finish(data, "ear", 3, sft=sft, reward_tags=0.3)
    finish(data, "ear", 1, ablation="no_tag_reward", sft=sft, reward_tags=0)
    finish(data, "ear", 4, ablation="count_missed", sft=sft, grpo_steps=9)  # of other settings, so not comparable
    written = tables(data)
    assert "table3" not in written
    assert written["reported"][["mean", "reported_mean"]].fillna(-1).to_numpy().tolist() == [
        [-1, 9.18],
        [50, 28.79],
        [75, 40.41],
    ]
    assert written["table4_reported"][["stage", "mean", "reported_mean"]].fillna(-1).to_numpy().tolist() == [
        ["no_relation_reward", -1, 33.34],
        ["no_tag_reward", 25, 36.81],
        ["ear", 75, 40.41],
        ["count_missed", -1, -1],
    ]
    assert written["details"].set_index(["variant", "metric"])["value"]["no_tag_reward_minus_ear", "mean"] == -50


@pytest.mark.parametrize(
    ("stage", "ablation", "other"),
    [
        ("baseline", "", {"instruction": "Another prompt."}),
        ("baseline", "", {"weights": ["replaced"]}),
        ("baseline", "", {"code": {"answers.parse_answer": "edited"}}),
        ("ear", "", {"rewards": ["the user's"]}),
        ("ear", "", {"data": "those"}),
        ("ear", "", {"rendering": {"4 x uint16": {}}}),
        ("ear", "", {"instruction": "Another prompt."}),
        ("ear", "grpo_only", {"lora_rank": 4}),
        ("ear", "no_tag_reward", {"reward_relation": 0.9}),
        ("ear", "no_tag_reward", {"reward_tags": 0.1}),  # not what the ablation's file says
        ("ear", "no_tag_reward", {"code": {"rewards.ear.r": "edited"}}),
    ],
    ids=str,
)
def test_a_run_that_does_not_belong_is_missing_and_named(data, capsys, stage, ablation, other):
    code = {"answers.parse_answer": "a", "rewards.ear.r": "b"}
    shared = {"instruction": "Point.", "weights": ["w"], "lora_rank": 8}
    grpo = shared | {"sft": finish(data, "sft", 2, code={"answers.parse_answer": "a"}, **shared).key, "code": code}
    grpo |= {"reward_tags": 0.3, "reward_valid_entity": 0.3, "reward_relation": 0.3, "cold_start": True}
    rows = {"baseline": shared | {"code": code}, "ear": grpo}
    rows |= {name: grpo | ablation_values(name) for name in ("grpo_only", "no_tag_reward")}
    del rows["grpo_only"]["sft"]
    settings, odd = load_settings("paper", out=data.path), ablation or stage

    def shown():
        for name, inputs in rows.items():
            finish(data, "baseline" if name == "baseline" else "ear", 1, ablation=name * (name not in STAGES), **inputs)
        return set(finished_runs(settings, data)[settings.backbone])

    assert shown() == {"sft", *rows}
    shutil.rmtree(run_folder(settings.model_copy(update={"ablation": ablation}), stage))
    rows[odd] = rows[odd] | other
    assert shown() == {"sft", *rows} - {odd}
    assert f"{'-'.join(filter(None, (stage, ablation)))} is left out" in capsys.readouterr().out


def test_a_backbone_of_other_settings_is_marked_and_one_of_its_own_files_settings_is_not(data):
    finish(data, "sft", 1, lora_rank=8, image_tokens=841)
    finish(data, "sft", 2, backbone="internvl2.5-4b", lora_rank=8, image_tokens=1280)
    finish(data, "sft", 3, backbone="qwen3-vl-4b", lora_rank=64, image_tokens=841)
    table = tables(data)["table2"].dropna()
    assert dict(zip(table["backbone"], table["mean"], strict=True)) == {
        "qwen2.5-vl-3b": 25,
        "internvl2.5-4b": 50,
        "qwen3-vl-4b (other lora_rank)": 75,
    }


def test_the_lenient_baseline_stands_beside_the_strict_one(data):
    finish(data, "baseline", 1)
    written = tables(data)
    assert written["lenient"][["stage", "mean"]].to_numpy().tolist() == [["baseline", 25], ["baseline_lenient", 50]]
    assert written["table2"]["mean"][0] == 25


def test_the_page_marks_a_table_whose_run_has_been_replaced(data):
    settings = load_settings("paper", out=data.path)
    finish(data, "sft", 1, lora_rank=8)
    tables(data)
    assert "Out of date" not in write_page(settings).read_text()
    finish(data, "sft", 2, lora_rank=4)
    assert "Out of date: runs/qwen2.5-vl-3b/sft has" in write_page(settings).read_text()


def test_a_remotezero_ablation_differs_from_the_standard_run_by_its_file_alone(data):
    standard = {"zero_padding": 0.15, "zero_penalty": 1, "verifier_model": "first"}
    runs = [finish(data, "start", 0), finish(data, "round1", 1, **standard)]
    finish(data, "round1", 2, ablation="padding_5", **standard | {"zero_padding": 0.05})
    finish(data, "round1", 3, ablation="padding_10", **standard | {"zero_padding": 0.1, "zero_penalty": 2})
    finish(data, "round1", 4, ablation="no_area_penalty", **standard | {"zero_penalty": 0, "verifier_model": "other"})
    assert set(ablations(runs, data.test)["variant"]) == {"standard", "padding_5", "padding_5_minus_standard"}


def test_an_alignment_variant_of_an_earlier_reward_model_or_budget_is_missing(data):
    sft = finish(data, "solver_sft", 1)
    full = finish(data, "tree_grpo", 1, sft=sft.key, prm="now", budget=None, method="tree_grpo")
    write_json(full.folder / "log.json", [{"sampled_tokens": 50}])
    for name, judge, budget in (("grpo", None, 50), ("grpo_drop_penalty", "before", 50), ("tree_only", None, 40)):
        finish(data, name, 1, sft=sft.key, prm=judge, budget=budget, method=name)
    assert set(seed_runs(load_settings("paper", out=data.path), sft, full)) == {"sft", "grpo", "tree_grpo"}


def test_the_variants_of_a_users_method_stand_beside_it_and_beside_no_other(data):
    sft = finish(data, "solver_sft", 1)
    full = finish(data, "tree_grpo", 1, sft=sft.key, prm="now", budget=None, method="tree_grpo", rewards=["mine"])
    write_json(full.folder / "log.json", [{"sampled_tokens": 50}])
    for name, origin in (("grpo", full.key), ("tree_only", "an earlier method")):
        finish(data, name, 1, sft=sft.key, prm=None, budget=50, method=name, rewards=["plain"], variant_of=origin)
    assert set(seed_runs(load_settings("paper", out=data.path), sft, full)) == {"sft", "grpo", "tree_grpo"}


def test_seeds_of_equal_settings_are_merged(data):
    for seed, right, rate in ((0, 1, 0.1), (1, 2, 0.1), (2, 3, 0.1), (3, 4, 0.5)):
        finish(data, "sft", right, seed, sft_learning_rate=rate)
    row = tables(data)["seeds"].iloc[-1]
    assert (row["variant"], row["metric"], row["value"], row["sd"], row["seeds"]) == ("sft", "mean", 50, 25, 3)


def test_table_1(data):
    extra = data.test[0].model_copy(update={"split": "train", "think": None, "objects_from": "review"})
    row = table1_forms(example_facts([*data.test, extra]))[1].iloc[0]
    assert row[["images", "instances", "with_reasoning", "min_side", "max_side"]].tolist() == [4, 5, 4, 64, 150]
    assert row[["objects_from_labels", "objects_from_review", "reported_instances"]].tolist() == [4, 1, 12091]


def test_names_stay_text_in_every_format(tmp_path):
    write_table(pd.DataFrame({"the_name": ["=a_b|<i>&"], "value": [-1.0]}), tmp_path, "t", "50% of a_b")
    assert "'=a_b|<i>&,-1.00" in (tmp_path / "t.csv").read_text()
    assert r"=a_b\|\<i\>\&" in (tmp_path / "t.md").read_text()
    assert all(text in (tmp_path / "t.tex").read_text() for text in (r"50\% of a\_b", r"=a\_b\textbar", r"\&"))
