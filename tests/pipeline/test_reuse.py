"""What becomes of stored runs when the code, the files or the user's settings change."""

import os
import re
import shutil
import time

import pytest
import torch
from PIL import Image, ImageOps
from stored_files import Stored
from support import tiny_backbone

from georeason.cli import main
from georeason.pipeline import ear
from georeason.pipeline.data import prepare_data
from georeason.pipeline.ear import run_baseline, run_ear, run_sft
from georeason.pipeline.going_on import going_on_from
from georeason.pipeline.models import describe_model, load_policy
from georeason.pipeline.report import ear_results, write_page, write_tables
from georeason.rewards import EarWeights
from georeason.rewards import ear as rewards
from georeason.runs.folders import Run
from georeason.runs.stages import Stage
from georeason.settings import load_settings
from georeason.settings.configs import Config
from georeason.support import files
from georeason.support.errors import InputError
from georeason.train.method import Method

pytestmark = pytest.mark.slow

DATA = {"train_examples": 4, "val_examples": 1, "test_examples": 2}
QUICK = DATA | {"sft_epochs": 1, "sft_validations": 1, "grpo_steps": 1, "grpo_generations": 2, "grpo_validations": 1}


def quick(out, **changes):
    return load_settings(out=out, **QUICK | changes)


def all_stages(settings, reward=None):
    data = prepare_data(settings)
    return run_baseline(settings, data), (sft := run_sft(settings, data)), run_ear(settings, data, sft, reward)


def state(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    all_stages(quick(out := tmp_path_factory.mktemp("finished")))
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def test_after_an_edit_of_the_library_the_user_chooses_and_nothing_is_lost(out, monkeypatch):
    first, before = all_stages(quick(out))[2].key, state(out)
    with monkeypatch.context() as patch:
        patch.setitem(rewards.ALPHA, "object", 1.0)
        with pytest.raises(
            InputError, match=r"(?s)/ear was made.*rewards\.ear\.entity_reward.*keep_stale=ear.*redo_stale=ear"
        ):
            all_stages(quick(out))  # the data, the baseline and SFT do not reach the reward
        assert state(out) == before
        settings = quick(out)
        data, results = ear_results(settings)
        assert (
            "other code than the library now has: tiny-qwen3-vl/ear." in write_tables(settings, results, data)["table2"]
        )
        *_, redone = all_stages(quick(out, redo_stale="ear"))
        assert [run.key for run in redone.superseded()] == [first] != [redone.key]
    assert all_stages(quick(out))[2].key == first  # the edit is undone, and the first run comes back

    monkeypatch.setitem(rewards.ALPHA, "object", 2.0)
    assert all_stages(quick(out, keep_stale="all"))[2].key == first
    assert "rewards.ear.entity_reward" in all_stages(quick(out))[2].record["kept_despite"]  # and is not asked again


def test_a_run_from_before_a_setting_existed_has_its_default(out):
    sft = all_stages(quick(out))[1]
    record = sft.record
    del record["inputs"]["sft_all"]
    files.write_json(sft.folder / "run.json", record)
    assert all_stages(quick(out))[1].record == record
    assert all_stages(quick(out, sft_all=True))[1].superseded()[0].record == record


def test_grpo_goes_on_from_all_the_weights_that_sft_trained(out):
    _, sft, run = all_stages(quick(out, trains="all", grpo_learning_rate=1e-12))
    taught, last = (load_policy(stage).backbone.model.state_dict() for stage in (sft, run))
    base = load_policy(sft.folder.with_name("baseline")).backbone.head.weight
    assert all(torch.allclose(taught[name], last[name]) for name in taught)
    assert not torch.equal(base, taught["lm_head.weight"]) and not run.adapter.exists()


def test_the_code_that_builds_a_papers_method_from_its_settings_counts(out, monkeypatch):
    monkeypatch.setattr("georeason.ear.method.ear_weights", lambda _: EarWeights(tags=0))
    with pytest.raises(InputError, match=r"(?s)ear\.method\.ear_method.*redo_stale=ear"):
        all_stages(quick(out))


def test_features_that_other_code_has_cached_are_not_used(out, monkeypatch):
    run, image = all_stages(quick(out))[1], prepare_data(quick(out)).test[0].image
    [before] = load_policy(run.folder).vision.views([image])
    monkeypatch.setattr("georeason.engine.vision.open_image", lambda path: ImageOps.flip(Image.open(path)))
    [after] = load_policy(run.folder).vision.views([image])
    assert not after.features.equal(before.features)


def test_a_redone_base_model_leaves_the_old_one_to_its_runs(out, monkeypatch):
    old = all_stages(quick(out))[1]
    monkeypatch.setattr("georeason.pipeline.made_models.task_words", lambda: ())
    with pytest.raises(InputError, match="redo_stale=models"):
        describe_model(quick(out), None)
    assert describe_model(quick(out, redo_stale="models"), None)["checkpoint"] != old.inputs["checkpoint"]
    assert load_policy(old.folder).predict(prepare_data(quick(out)).test) == old.predictions()


def test_an_edited_reward_is_another_run_and_is_not_shown_as_ear(out):
    table = {"bonus": 1}
    settings = quick(out)

    def reward(completions, **_):
        return [table["bonus"] * len(completion[0]["content"]) for completion in completions]

    first, same = (all_stages(settings, [reward])[2].key for _ in range(2))
    table["bonus"] = -1
    assert first == same != all_stages(settings, [reward])[2].key
    assert list(ear_results(settings)[1][settings.backbone]) == ["baseline", "sft"]


def test_a_reward_without_a_fingerprint_is_never_reused(tmp_path, capsys):
    numbers, done = (number for number in range(9)), []
    for _ in range(2):
        method = Method(rewards=[lambda: next(numbers)])
        Stage(tmp_path / "run", Config(), lambda *_: done.append(1), method=method).run(quick(tmp_path))
    assert len(done) == 2
    assert "reaches a generator" in capsys.readouterr().out


def test_runs_of_version_0_4_are_reported_and_never_redone_unasked(tmp_path):
    stored = Stored.copied_to(tmp_path)
    then = Run(stored.run("ear")).record["settings"] | {"out": stored.profile.parent}
    settings, before = load_settings(**then), state(stored.profile / "runs")
    keys = [Run(stored.run(name)).key for name in ("sft", "ear")]
    assert {"sft", "ear"} <= ear_results(settings)[1][settings.backbone].keys()
    with pytest.raises(InputError, match=r"(?s)made by georeason 0\.4.*keep_stale=data"):
        prepare_data(settings)
    data = prepare_data(keeping := load_settings(**then, keep_stale="all"))
    with pytest.raises(InputError, match=r"from other inputs \(sft_epochs\)"):
        run_sft(load_settings(**then | {"sft_epochs": 77}, keep_stale="all"), data)
    assert state(stored.profile / "runs") == before
    for chosen in (keeping, settings):
        kept = (sft := run_sft(chosen, data)), run_ear(chosen, data, sft)
        assert [run.key for run in kept] == keys
    assert load_policy(kept[1].folder).predict(data.test) == kept[1].predictions()
    assert {"sft", "ear"} <= ear_results(settings)[1][settings.backbone].keys()


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja", "processor_config.json"])
def test_an_adapter_is_refused_on_a_changed_base_model(out, capsys, name):
    run = all_stages(quick(out))[2]
    with (run.base_folder / name).open("ab") as file:
        file.write(b" ")
    cause = f"trained on another base model.*{'weights' if name.endswith('tensors') else name}"
    with pytest.raises(InputError, match=cause):
        load_policy(run.folder)
    assert main(["export", str(run.folder), "--out", str(out / "export")]) == 1
    assert re.search(cause, capsys.readouterr().err)


def test_a_hub_model_is_opened_at_its_runs_commit(monkeypatch, tmp_path):
    record = {"checkpoint": "some/model", "revision": "c" * 40, "weights": [], "instruction": "", "box_frame": None}
    files.write_json(tmp_path / "run.json", {"format": 1, "inputs": record | {"image_tokens": 4, "max_new_tokens": 4}})
    (tmp_path / "finished").touch()
    asked = []
    monkeypatch.setattr("georeason.pipeline.models.load_backbone", lambda *a: asked.append(a) or tiny_backbone("llava"))
    load_policy(tmp_path)
    assert [(arguments[0], arguments[3]) for arguments in asked] == [("some/model", "c" * 40)]


def test_a_copied_run_finds_its_base_model_or_says_that_it_is_missing(tmp_path):
    data = prepare_data(settings := quick(tmp_path / "out"))
    copy = shutil.copytree(run_baseline(settings, data).folder, tmp_path / "shared" / "copy")
    assert load_policy(copy).predict(data.test) == Run(copy).predictions()
    assert list(copy.parent.iterdir()) == [copy]
    shutil.rmtree(settings.folder / "models")
    with pytest.raises(InputError, match=r"its base model .*models/tiny-qwen3-vl-\w+ is missing"):
        load_policy(copy)


def test_exports_as_backbones_keep_their_frame_budget_and_runs(tmp_path):
    stored = Stored.copied_to(tmp_path)
    trained, runs = Run(stored.export).inputs, []
    for name in "ab":
        export = shutil.copytree(stored.export, tmp_path / name / "final")
        runs.append(quick(tmp_path / "out", backbone=export))
    runs = [run_baseline(settings, prepare_data(settings)) for settings in [*runs, *runs]]
    assert [run.folder.parent.name for run in runs] == ["final", "b-final"] * 2
    assert not any(run.superseded() for run in runs)
    backbone = load_policy(runs[0].folder).backbone
    assert (
        (backbone.frame.extent, backbone.image_tokens) == (trained["box_frame"], trained["image_tokens"]) != (1000, 841)
    )
    assert quick(tmp_path, backbone=stored.export, image_tokens=9).image_tokens == 9


def test_nothing_in_use_is_moved_whatever_the_flags(out):
    settings, other = quick(out), {"train_examples": 5, "redo_stale": "all"}
    data = prepare_data(settings)

    def work(*_):
        with pytest.raises(InputError, match=r"Another stage is running on .*data,"):
            prepare_data(quick(out, **other))
        with pytest.raises(InputError, match=r"Another stage is running on .*sft,"):
            run_sft(quick(out, sft_epochs=2), data)

    after = {"sft": run_sft(settings, data)}
    assert Stage(out / "training", Config(), work, data=data, after=after).run(settings).finished
    assert not list(out.rglob("*.in-use"))
    prepare_data(quick(out, train_examples=5))  # now it may go
    (data.path.parent / "images").rename(out / "gone")
    with pytest.raises(InputError, match="have changed or moved since it was read"):
        run_sft(quick(out, sft_epochs=2), data)


def test_reporting_changes_nothing_and_shows_the_standard_runs_answers(out):
    all_stages(quick(out, ablation="no_tag_reward"))
    before, settings = state(out), load_settings(out=out)  # as notebook 07 comes: these settings mean other data
    data, results = ear_results(settings)
    assert len(data.test) == DATA["test_examples"]
    assert "table4" in write_tables(settings, results, data)
    assert re.findall("<h3>(.*)</h3>", write_page(settings).read_text()) == ["tiny-qwen3-vl/ear"]
    written = {path for path, _ in state(out).items() - before.items()}
    assert {path.relative_to(settings.folder).parts[0] for path in written} == {"tables", "report.html"}
    with pytest.raises(InputError, match="holds no data of these settings"):
        ear_results(load_settings(out=out, test_examples=9))


def test_a_later_notebook_goes_on_from_the_users_runs(out, capsys):
    def notebook_03(**typed):
        return going_on_from(load_settings(out=out, **typed), "data", "sft")

    settings = notebook_03()
    assert "with its sft_epochs=1, sft_validations=1." in capsys.readouterr().out
    assert ear.unfinished_stages(settings, prepare_data(settings)) == {"ear"}  # GRPO's settings are this notebook's
    assert settings.grpo_steps == load_settings().grpo_steps
    assert notebook_03(sft_epochs=3).sft_epochs == 3
    assert (notebook_03(seed=1).seed, notebook_03(seed=1).sft_epochs) == (1, 1)


def test_a_files_digest_is_remembered_until_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SETTLED_NS", 0)
    (path := tmp_path / "weights").write_bytes(b"first")
    first, status = files.file_digest(path), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr("hashlib.file_digest", None)
        assert files.file_digest(path) == first
    time.sleep(0.02)  # a tick of the file system's clock
    path.write_bytes(b"other")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` would
    assert files.file_digest(path) != first
