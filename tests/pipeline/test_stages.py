import math
import shutil

import pytest
import torch
from support import noise_examples, tiny_backbone, write_nwpu

from georeason.backbones.tiny import random_model
from georeason.data.examples import by_image, write_records
from georeason.data.images import open_image
from georeason.ear.results import finished_runs
from georeason.pipeline import preflight
from georeason.pipeline.data import prepare_data
from georeason.pipeline.ear import run_baseline, run_ear, run_sft, taught_model
from georeason.pipeline.models import describe_model, load_policy
from georeason.runs.claims import Identity
from georeason.runs.folders import Run
from georeason.runs.stages import stage
from georeason.settings import load_settings
from georeason.support.errors import InputError

pytestmark = pytest.mark.slow


def quick(folder, **changes):
    return load_settings(**{"out": folder, "sft_epochs": 1, "grpo_steps": 2} | changes)


@pytest.mark.parametrize("backbone", ["tiny-qwen2.5-vl", "tiny-qwen3-vl", "tiny-smolvlm"])
def test_a_moved_run_loads_with_its_own_preprocessing_prompt_and_frame(backbone, tmp_path):
    asking = {"image_tokens": 9, "instruction": "Point {frame}."}
    settings = quick(tmp_path / "a", backbone=backbone, **asking)
    data = prepare_data(settings)
    run = run_ear(settings, data, run_sft(settings, data))
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("cache"))
    shutil.rmtree(settings.folder / "models")
    policy = load_policy(tmp_path / "b" / run.folder.relative_to(tmp_path / "a"))
    assert (policy.backbone.image_tokens, policy.instruction) == (9, "Point from 0 to 31.")
    assert policy.predict(data.test) == run.predictions()


@pytest.mark.parametrize(
    ("changes", "frames"), [({"box_frame": 20}, [20, 20]), ({"location_tokens": True}, [99, 31])], ids=str
)
def test_a_local_checkpoint_with_a_frame_of_our_choice(changes, frames, tmp_path):
    model = tiny_backbone("idefics3")
    model.model.save_pretrained(tmp_path / "mine")
    model.processor.save_pretrained(tmp_path / "mine")
    settings = quick(tmp_path / "out", backbone=tmp_path / "mine", max_new_tokens=200, test_examples=1, **changes)
    data = prepare_data(settings)
    runs = run_baseline(settings, data), run_sft(settings, data)
    assert [load_policy(run.folder).backbone.frame.extent for run in runs] == frames


def test_finished_stages_are_reused_and_replaced_ones_kept(tmp_path, capsys):
    settings, other = quick(tmp_path), quick(tmp_path, sft_learning_rate=0.02)
    data = prepare_data(settings)
    run_baseline(settings, data)
    sft = run_sft(settings, data)
    run_ear(settings, data, sft)
    written = (sft.folder / "log.json").stat().st_mtime_ns
    run_sft(quick(tmp_path, grpo_beta=0.5, token_budget=99), data)
    assert (sft.folder / "log.json").stat().st_mtime_ns == written

    run_sft(other, data)
    assert "other inputs (sft_learning_rate)" in capsys.readouterr().out
    assert (sft.folder / "log.json").stat().st_mtime_ns != written
    assert list(finished_runs(other, data)[other.backbone]) == ["baseline", "sft"]  # EAR is stale

    run_sft(settings, data)
    assert (sft.folder / "log.json").stat().st_mtime_ns == written
    assert list(finished_runs(settings, data)[other.backbone]) == ["baseline", "sft", "ear"]
    assert run_sft(quick(tmp_path, seed=1), data).folder.name == "sft-seed1"


def test_the_baseline_has_none_of_the_words_that_absent_targets_add(tmp_path):
    settings = load_settings(out=tmp_path, absent_share=0.5)
    data = prepare_data(settings)
    plain, worded = (describe_model(settings, examples)["checkpoint"] for examples in (None, data))
    assert run_baseline(settings, data).record["inputs"]["checkpoint"] == plain != worded


def test_a_folder_has_one_writer_and_strangers_files_are_safe(tmp_path):
    settings = quick(tmp_path)
    with stage(tmp_path / "a", Identity({}, {}), settings), pytest.raises(InputError, match="Another process"):
        stage(tmp_path / "a", Identity({}, {}), settings).__enter__()
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "examples.jsonl").touch()
    with pytest.raises(InputError, match="did not write"):
        stage(tmp_path / "b", Identity({}, {}), settings).__enter__()


def test_a_finished_stage_has_any_number_of_readers_and_none_finishes_anothers_work(tmp_path):
    settings, folder = quick(tmp_path), tmp_path / "a"
    slow, fast = Identity({"rate": 1}, {}), Identity({"rate": 2}, {})
    with stage(folder, slow, settings):
        pass
    with stage(folder, slow, settings) as first, stage(folder, slow, settings) as second:
        assert first.finished
        assert second.finished
        with pytest.raises(KeyboardInterrupt), stage(folder, fast, settings):
            raise KeyboardInterrupt
    assert not first.finished


def test_data_from_an_nwpu_folder_or_an_examples_file(tmp_path):
    write_nwpu(tmp_path / "nwpu", 10)
    chips = prepare_data(quick(tmp_path / "out", data=tmp_path / "nwpu", chips=2))
    assert [len({e.source for e in split}) for split in (chips.train, chips.val, chips.test)] == [7, 1, 2]

    examples = noise_examples(tmp_path, 5)
    write_records(path := tmp_path / "own.jsonl", [*examples[:4], examples[4].model_copy(update={"split": "test"})])
    given = prepare_data(settings := quick(tmp_path / "out", data=path))
    assert (len(given.train), len(given.val), len(given.test)) == (3, 1, 1)
    examples[2].image.unlink()
    with pytest.raises(InputError, match=r"own\.jsonl, example 'train2'.*missing"):
        prepare_data(settings)


def test_the_paper_profile_lists_all_that_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(preflight, "HOST_GIB", 10**6)
    monkeypatch.setattr(preflight, "OUTPUT_GIB", 10**9)
    with pytest.raises(InputError, match=r"(?s)needs DATA.*CUDA GPU.*main memory.*GiB free"):
        preflight.preflight(load_settings("paper", out=tmp_path, paper_data=False))


def test_cutting_smolvlm_gives_a_model_of_finer_tokens_that_reloads_and_reads_no_image_twice(tmp_path, monkeypatch):
    model, processor = random_model("idefics3", vision={"intermediate_size": 256})
    model.config.scale_factor = 4
    type(model)(model.config).save_pretrained(tmp_path / "mine")
    processor.save_pretrained(tmp_path / "mine")
    cut = {"location_tokens": True, "vision_layers": 1, "language_layers": 1, "tower_steps": 5, "image_tokens": 4}
    settings = quick(tmp_path / "out", backbone=tmp_path / "mine", max_new_tokens=200, test_examples=1, **cut)
    data = prepare_data(settings)
    run = run_sft(settings.model_copy(update={"sft_share": 0.01}), data)  # on one image
    policy = load_policy(run.folder)
    images = [group[0].image for group in by_image(data.train)]
    fresh = policy.vision.encode(list(map(open_image, images)))
    with monkeypatch.context() as patch:
        patch.delattr(policy.backbone.model.model, "vision_model")
        for cached, view in zip(policy.vision.views(images), fresh, strict=True):
            assert (cached.tokens.tolist(), cached.size) == (view.tokens.tolist(), view.size)
            torch.testing.assert_close(cached.features, view.features, atol=1e-4, rtol=1e-4)
    assert len(policy.backbone.model.get_decoder().layers) == 1
    assert policy.vision.views([data.test[0].image])[0].features.shape[1] == 16
    assert policy.predict(data.test) == run.predictions()


def test_sft_takes_its_share_of_the_images_and_other_papers_start_from_all(tmp_path):
    settings = quick(tmp_path, reasoning_share=1, sft_batch=1, sft_validations=0, test_examples=1)
    data = prepare_data(settings)
    images = len(by_image(data.train))
    assert taught_model(settings)["taught"] == "sft"

    halved = settings.model_copy(update={"sft_share": 0.5, "sft_epochs": 2, "taught_epochs": 0.5})
    own = run_sft(halved, data)
    taught = Run(own.folder.with_name(taught_model(halved)["taught"]))
    assert [run.log[-1]["step"] for run in (own, taught)] == [2 * math.ceil(images / 2), math.ceil(images / 2)]
    assert (taught.folder.name, taught.inputs["sft_share"]) == ("sft-all", 1)
