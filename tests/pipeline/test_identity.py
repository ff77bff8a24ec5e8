"""Each setting and each kind of input, changed in turn, against the stages that may then not be reused.

Nothing is trained: a stage with a model only writes its record.
"""

import shutil
from dataclasses import replace
from functools import cache, partial
from types import FunctionType, MethodType

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import noise_examples, tiny_backbone, write_nwpu

from georeason.data.examples import write_records
from georeason.data.masks import encode
from georeason.demo.practice import write_practice_sets
from georeason.pipeline import ear
from georeason.pipeline.annotation import AnnotationSteps
from georeason.pipeline.data import prepare_data
from georeason.pipeline.geosolver import alignment, look, prm, process, search
from georeason.pipeline.geosolver import sft as solver
from georeason.pipeline.geosolver.problems import prepare_problems
from georeason.pipeline.remotezero import rounds as remotezero
from georeason.pipeline.remotezero import studies as reward_studies
from georeason.pipeline.remotezero.queries import prepare_queries
from georeason.runs import stages
from georeason.runs.folders import Run
from georeason.runs.reach import Reached
from georeason.settings import Settings, load_settings
from georeason.support.files import digest

EAR, ROUNDS = {"sft", "ear"}, {"round1", "round2", "round_masks"}
ZERO = {"start", "rewards", *ROUNDS}
SEARCHES = {"search", "search_prm", "search_look", "search_rules"}
ALIGNED = {"tree_grpo", "grpo", *SEARCHES}
JUDGED = {"prm", *ALIGNED} - {"grpo"}  # grpo has no reward model, and here a fixed budget
SOLVER = {"solver_sft", "process", "prm", "look", *ALIGNED}
LOOKED = {"look", "search_look", "search_rules"}
TRAINED = EAR | ROUNDS | SOLVER
MODEL = {"baseline", *EAR, *ZERO, *SOLVER}
SOURCES = {"data", "queries", "problems"}
# For each setting: another value, the stages whose result it can change, and what else must be set for it to matter.
# A stage that trains on a data stage's examples is not listed with it; the tests below the table follow the data.
LOCATED = {"location_tokens": True, "checkpoint": "FIRST", "data": "NWPU"}
CHANGES = {
    "data": ("NWPU", SOURCES),
    "generated": (False, SOURCES, {"data": "NWPU"}),
    "download": (True, SOURCES),
    "paper_data": (True, SOURCES),
    "bands": ("3,2,1", SOURCES),
    "nodata": (7, SOURCES),
    **dict.fromkeys(("train_examples", "val_examples", "test_examples"), (3, {"data", "queries"})),
    **dict.fromkeys(("reasoning_share", "absent_share"), (0.5, {"data"})),
    **dict.fromkeys(("chips", "held_out_chips", "assistant_image_tokens"), (3, {"data"})),
    **dict.fromkeys(("assistant", "partial_classes"), ("other", {"data"})),
    "assistant_url": ("http://127.0.0.1/v1", {"data"}),
    "assistant_steps": ("select", {"data"}),
    "use_proposals": (True, {"data"}),
    **dict.fromkeys(
        ("solver_scenes", "solver_test_scenes", "solver_chips", "solver_held_out_chips"), (3, {"problems"})
    ),
    **dict.fromkeys(("solver_train_problems", "solver_test_problems"), (3, {"problems"})),
    "backbone": ("tiny-smolvlm", MODEL),
    "checkpoint": ("FIRST", MODEL),
    "family": ("llava", MODEL),
    "stand_in": (False, MODEL, {"backbone": "FIRST", "family": "llava"}),
    "pretrain_steps": (3, MODEL, {"checkpoint": "demo"}),
    "image_tokens": (9, MODEL),
    "box_frame": (50, MODEL, {"checkpoint": "FIRST"}),
    "location_tokens": (False, MODEL - {"baseline"}, LOCATED),
    **dict.fromkeys(("vision_layers", "language_layers", "tower_steps"), (3, MODEL - {"baseline"}, LOCATED)),
    "instruction": ("Point.", {"baseline", *EAR}),
    "max_new_tokens": (9, {"baseline", *EAR, *ZERO}),
    "seed": (1, TRAINED - {"process", "prm", "look"}),
    **dict.fromkeys(("lora_rank", "lora_alpha", "weight_decay"), (3, TRAINED)),
    "optimizer": ("muon", TRAINED),
    "trains": ("tower", TRAINED),
    "load_in_4bit": (True, MODEL),
    **dict.fromkeys(("sft_epochs", "sft_batch", "sft_validations"), (3, EAR)),
    **dict.fromkeys(("sft_learning_rate", "sft_warmup", "sft_dropout"), (0.5, EAR | SOLVER)),
    "sft_all": (True, EAR),
    "sft_share": (0.5, EAR),
    "taught_epochs": (7, ZERO | SOLVER, LOCATED),
    "sft_max_length": (999, SOLVER),
    "ablation": ("no_tag_reward", {"ear"}),
    "cold_start": (False, {"ear"}),
    **dict.fromkeys(("grpo_epochs", "grpo_steps", "grpo_validations"), (3, {"ear"})),
    **dict.fromkeys(("reward_tags", "reward_valid_entity", "reward_relation"), (0.5, {"ear"})),
    "reward_count_missed": (True, {"ear"}),
    "grpo_prompts": (3, {"ear", *ROUNDS}),
    "grpo_generations": (3, {"ear", *ROUNDS, *ALIGNED}),
    **dict.fromkeys(("grpo_learning_rate", "grpo_warmup", "grpo_beta"), (0.5, {"ear", *ROUNDS, *ALIGNED})),
    "grpo_temperature": (0.5, {"ear", *ROUNDS, *SOLVER} - {"solver_sft", "look"}),
    **dict.fromkeys(("grpo_updates", "grpo_resamples"), (3, {"ear", *ROUNDS, *ALIGNED})),
    **dict.fromkeys(("grpo_clip_low", "grpo_clip_high"), (0.5, {"ear", *ROUNDS, *ALIGNED})),
    "grpo_loss": ("dapo", {"ear", *ROUNDS, *ALIGNED}),
    "grpo_scaling": ("none", {"ear", *ROUNDS, *ALIGNED}),
    "zero_rounds": (3, ROUNDS, {"zero_growing": True}),
    **dict.fromkeys(("zero_steps", "zero_learning_rate"), (3, ROUNDS)),
    "zero_evolve": (False, ROUNDS),
    **dict.fromkeys(("zero_growing", "zero_labels"), (True, ROUNDS)),
    **dict.fromkeys(("zero_padding", "zero_penalty", "zero_free_share"), (0.5, {"rewards", *ROUNDS})),
    **dict.fromkeys(("zero_instruction", "zero_query_prefix"), ("Find", ZERO)),
    "verifier": ("FIRST", {"rewards", *ROUNDS}),
    "verifier_url": ("http://127.0.0.1/v1", {"rewards", *ROUNDS}),
    "verifier_question": ("{query}?", {"rewards", *ROUNDS}),
    "tight_reward": (True, ROUNDS),  # the perturbed boxes get both rewards anyway, as these examples have masks
    "tight_rounds": (1, ROUNDS, {"tight_reward": True}),
    "segmenter": ("FIRST", {"rewards", *ROUNDS}, {"tight_reward": True}),
    "segmenter_side": (128, {"rewards", *ROUNDS}, {"tight_reward": True}),
    "contest_objects": (3, {"rewards"}),
    "contest_segmenter_side": (128, {"rewards"}),
    "verifier_rivals": ("the ship, the bridge", {"rewards", *ROUNDS}),
    "verifier_side": (64, {"rewards", *ROUNDS}),
    "zero_update": ("imitation", ROUNDS),
    **dict.fromkeys(("zero_epochs", "zero_batch", "zero_least_reward"), (3, ROUNDS)),
    **dict.fromkeys(("zero_chips", "zero_held_out_chips"), (3, {"queries"})),
    "solver_instruction": ("Solve.", SOLVER),
    **dict.fromkeys(("solver_max_tokens", "solver_lora_rank", "solver_sft_epochs", "solver_sft_batch"), (3, SOLVER)),
    **dict.fromkeys(("solver_sft_learning_rate", "solver_reasoning_share"), (0.5, SOLVER)),
    "solver_sft_validations": (3, SOLVER),
    "solver_released": (True, SOLVER),
    "solver_look": (False, set()),
    "solver_verifier": ("second_look", JUDGED - {"prm"}),
    **dict.fromkeys(("solver_steps", "solver_prompts", "solver_learning_rate"), (3, ALIGNED)),
    **dict.fromkeys(("drop_threshold", "drop_penalty"), (0.9, ALIGNED)),
    **dict.fromkeys(
        ("tree_chains", "tree_forks", "tree_continuations", "tree_iterations"), (3, SOLVER - {"solver_sft", "look"})
    ),
    **dict.fromkeys(("process_trees", "process_injections", "process_min_std"), (3, {"process", *JUDGED})),
    **dict.fromkeys(("prm_epochs", "prm_batch", "prm_tail", "prm_learning_rate", "prm_ranking"), (3, JUDGED)),
    "prm_soft": (True, JUDGED),
    **dict.fromkeys(("look_layers", "look_side", "look_problems"), (99, LOOKED)),
    **dict.fromkeys(("look_samples", "look_jitters", "look_steps"), (3, LOOKED)),
    "look_encoder": ("FIRST", LOOKED),
    "look_least_gain": (0.5, {"search_look"}),
    **dict.fromkeys(("search_budget", "search_temperature"), (3, SEARCHES)),
    "search_tasks": ("counting", SEARCHES),
    "search_width": (3, SEARCHES - {"search_rules"}),
    "search_val_images": (3, {"search_rules"}),
    "search_aggregate": ("last", SEARCHES - {"search_look"}),
    "search_likelihood": (1, SEARCHES - {"search_look"}),
    "search_small_beams": (False, {"search", "search_prm"}),
    "search_settled": (0.5, {"search", "search_prm"}),
    "search_prm": ("FIRST", SEARCHES - {"search_look"}),
    # These choose a folder, which stages run, or how fast. Every run is reused.
    **dict.fromkeys(("gpus", "token_budget", "grpo_max_length", "weights_gib", "gpu_gib"), (3, set())),
    **dict.fromkeys(("activation_checkpointing", "check_first", "solver_ablations"), (True, set())),
    **dict.fromkeys(("variant", "reported_as", "keep_stale", "redo_stale"), ("other", set())),
    "report_to": ("tensorboard", set()),
    "out": ("OTHER", set()),
    "profile": ("other", set()),
}
SMALL = {"train_examples": 2, "val_examples": 1, "test_examples": 1, "solver_scenes": 1, "solver_test_scenes": 1}


class Planned(Run):
    """In place of a finished run. Its key is its stage's identity."""

    def __init__(self, folder, inputs):
        vars(self).update(folder=folder, planned=inputs)

    key = property(lambda self: digest(self.planned))
    inputs = property(lambda self: self.planned)
    record = property(lambda self: {"inputs": self.planned})
    log = property(lambda self: [{"sampled_tokens": 9}])


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A model, data of each kind, and the examples of the smoke profile."""
    folder = tmp_path_factory.mktemp("inputs")
    tiny_backbone("idefics3").save(folder / "FIRST")
    (folder / "FIRST" / "run.json").write_text('{"format": 1, "inputs": {}}')  # so that it serves as `search_prm`
    shutil.copytree(folder / "FIRST", folder / "SECOND")
    write_nwpu(folder / "NWPU", 10)
    settings = load_settings(out=folder, **SMALL)
    queries = prepare_queries(settings)
    queries.test[0] = queries.test[0].model_copy(update={"mask_rle": encode(np.ones((1, 1), dtype=bool))})
    return folder, prepare_data(settings), queries, prepare_problems(settings)


@pytest.fixture
def identities(inputs, monkeypatch):
    """A function from settings to each stage's identity, found by running all of them without their work."""
    folder, examples, queries, problems = inputs
    found, run = {}, stages.Stage.run

    class Stop(Exception):
        pass

    def plan(stage, settings):
        assert not _holds_settings(stage.work), f"{stage.folder.name} could read any setting"
        if stage.folder.parent.name == "models":  # it gets its record, and no weights
            return run(replace(stage, work=lambda *_: None), settings)
        found.setdefault(stage.folder.name.partition("-")[0], digest(stage.identity.inputs))
        if stage.folder.name in SOURCES:
            raise Stop
        return Planned(stage.folder, stage.identity.inputs)

    def find(**changes):
        paths = {name: str(folder / value) for name, value in changes.items() if str(value).isupper()}
        values = {"out": folder, "segmenter": str(folder / "SECOND")} | SMALL | changes | paths
        settings = load_settings(**values | {"profile": "smoke"}).model_copy(
            update={"profile": values.get("profile", "smoke")}
        )
        found.clear()
        for prepare in (prepare_data, prepare_queries, prepare_problems):
            with pytest.raises(Stop):
                prepare(settings)
        ear.run_baseline(settings, examples)
        ear.run_ear(settings, examples, ear.run_sft(settings, examples))
        reward_studies.run_perturbations(settings, queries)
        reward_studies.run_segmentation(settings, queries, remotezero.run_rounds(settings, queries))
        experiment = solver.Experiment(settings, problems)
        solver.run_solver_sft(experiment)
        process.run_process_data(experiment)
        alignment.run_alignment(experiment, "grpo")
        policy = alignment.run_alignment(experiment)
        search.run_rescoring(experiment, search.run_search(experiment, policy), policy, prm.run_prm(experiment))
        search.run_look_search(experiment, policy)
        search.run_rules(experiment, policy, [search.search_prm(experiment), look.run_look(experiment)])
        return {name: found.get(name) for name in MODEL | SOURCES}

    monkeypatch.setattr(stages.Stage, "run", plan)
    monkeypatch.setattr(stages, "reach", lambda *_: Reached([], {}, []))
    monkeypatch.setattr(ear, "prepare_data", lambda _: examples)
    monkeypatch.setattr(search.Validated, "store", lambda *_: None)
    monkeypatch.setattr(reward_studies, "labelled_test_images", lambda *_: [])
    return find


def _holds_settings(value):
    """Whether work can get at `Settings` through its arguments, its closures or their attributes."""
    if isinstance(value, partial):
        return any(map(_holds_settings, (value.func, *value.args, *value.keywords.values())))
    if isinstance(value, FunctionType):
        return any(_holds_settings(cell.cell_contents) for cell in value.__closure__ or ())
    if isinstance(value, MethodType):
        return _holds_settings(value.__self__)
    return any(isinstance(part, Settings) for part in (value, *getattr(value, "__dict__", {}).values()))


def changed(before, after):
    return {name for name in before if before[name] != after[name]}


def test_no_setting_is_left_out():
    assert CHANGES.keys() == Settings.model_fields.keys(), "Say in CHANGES which stages a new setting can change."


@pytest.mark.slow
def test_each_setting_changes_the_stages_that_it_can_and_no_other(identities):
    standard = cache(identities)
    assert all(standard().values())
    wrong = {}
    for name, (value, expected, *needs) in CHANGES.items():
        needs = needs[0] if needs else {}
        if (found := changed(standard(**needs), identities(**needs | {name: value}))) != expected:
            wrong[name] = {"reused": expected - found, "done again": found - expected}
    assert not wrong


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("checkpoint", MODEL), ("verifier", {"rewards", *ROUNDS}), ("segmenter", {"rewards", *ROUNDS})],
)
def test_each_file_of_a_local_model_counts_and_its_card_does_not(identities, inputs, tmp_path, setting, expected):
    model = shutil.copytree(inputs[0] / "FIRST", tmp_path / "model")
    find = partial(identities, tight_reward=True, **{setting: model})
    files = [path for path in model.iterdir() if path.name != "run.json"]
    assert {"model.safetensors", "tokenizer.json", "chat_template.jinja", "processor_config.json"} < {
        path.name for path in files
    }
    before = find()
    (model / "README.md").write_text("A card.")
    assert find() == before
    for path in files:
        path.write_bytes(path.read_bytes() + b" ")
        assert changed(before, before := find()) == expected, path.name


def test_a_hub_models_commit_counts_and_is_read_from_the_cache(identities, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def at(commit):
        cached = tmp_path / "models--some--model"
        for path, text in ((f"snapshots/{commit}/config.json", "{}"), ("refs/main", commit)):
            (cached / path).parent.mkdir(parents=True, exist_ok=True)
            (cached / path).write_text(text)
        return identities(backbone="some/model")

    assert changed(at("a" * 40), at("b" * 40)) == MODEL


def test_every_stage_that_goes_on_from_a_kept_run_of_version_0_4_has_its_prompt(inputs, monkeypatch):
    folder, examples, queries, problems = inputs
    versions, run = {}, stages.Stage.run

    class Kept(Planned):
        record = property(lambda self: {"inputs": {}})  # as that version wrote it, with no prompt version

    def plan(stage, settings):
        if stage.folder.parent.name == "models":
            return run(replace(stage, work=lambda *_: None), settings)
        versions[stage.folder.name] = stage.inputs.get("prompt_version")
        return Kept(stage.folder, stage.identity.inputs)

    monkeypatch.setattr(stages.Stage, "run", plan)
    monkeypatch.setattr(stages, "reach", lambda *_: Reached([], {}, []))
    settings = load_settings(out=folder, **SMALL)
    ear.run_ear(settings, examples, ear.run_sft(settings, examples))
    remotezero.run_rounds(settings, queries)
    alignment.run_alignment(solver.Experiment(settings, problems))
    assert {name for name in versions if versions[name] == 1} == {"ear", "round1", "round2", "prm", "tree_grpo"}


def test_a_local_assistants_weights_and_the_sets_count(inputs, tmp_path):
    model, sets = shutil.copytree(inputs[0] / "FIRST", tmp_path / "model"), write_practice_sets(tmp_path / "sets")
    settings = load_settings(out=tmp_path, data=sets, assistant=str(model))
    seen = [AnnotationSteps(settings).inputs()]
    for path in (model / "model.safetensors", next(sets.rglob("*.jpg"))):
        path.write_bytes(path.read_bytes() + b" ")
        seen.append(AnnotationSteps(settings).inputs())
    assert len({*map(digest, seen)}) == 3


@pytest.mark.slow
def test_labels_pixels_and_a_links_target_reach_the_stages_that_train(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        examples = noise_examples(tmp_path / name, 5)
    examples[4] = examples[4].model_copy(update={"split": "test"})
    write_records(path := tmp_path / "examples.jsonl", examples)
    path.write_text(path.read_text().replace('"b/', '"images/'))
    (tmp_path / "images").symlink_to("a")
    settings = load_settings(out=tmp_path / "out", data=path)

    def identity():
        data = prepare_data(settings)
        assert data.test[0].image.samefile(tmp_path / "images" / "train4.png")
        return digest(ear.sft_stage(settings, data).identity.inputs)

    def flip(folder):
        ImageOps.invert(Image.open(image := tmp_path / folder / "train0.png")).save(image)

    first = identity()
    (tmp_path / "images").unlink()
    (tmp_path / "images").symlink_to("b")
    assert identity() == first  # the same pixels in another place
    flip("b")
    assert (flipped := identity()) != first
    (tmp_path / "images").unlink()
    (tmp_path / "images").symlink_to("a")
    assert identity() == first
    path.write_text(path.read_text().replace("the ship far", "the pier far", 1))
    assert identity() not in (first, flipped)

    data = prepare_data(settings)
    whole = data.inputs
    del data.train[0]  # as a user might, for a quick trial
    assert data.inputs != whole
