"""`georeason evaluate` and `georeason score`, held against what the stages wrote and the tables compute."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from stored_files import Stored
from support import write_raster

import georeason as gr
from georeason.cli import main
from georeason.data.answers import remap_entities
from georeason.data.examples import Prediction, read_examples, read_predictions, write_records
from georeason.engine.policy import Policy
from georeason.evaluation.metrics import grounding_tally, measure
from georeason.geosolver.look.verifier import LOOK
from georeason.geosolver.prm import HEAD
from georeason.geosolver.tasks.metrics import metric_name, task_rates
from georeason.geosolver.tasks.problems import TASKS, read_problems
from georeason.geosolver.tasks.traces import FORMATS
from georeason.grounding.grounder import Grounder
from georeason.grounding.results import Question
from georeason.pipeline.data import prepare_data
from georeason.pipeline.ear import run_baseline, run_sft
from georeason.pipeline.evaluation import evaluate
from georeason.pipeline.models import load_policy
from georeason.pipeline.remotezero.queries import prepare_queries
from georeason.pipeline.remotezero.rounds import run_rounds
from georeason.runs.claims import refuse_if_in_use
from georeason.runs.folders import Run
from georeason.settings import load_settings
from georeason.settings.geosolver import RULES_FILE
from georeason.support.errors import InputError

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(tmp_path):
    return Stored.copied_to(tmp_path)


@pytest.fixture
def command(capsys):
    """Runs a command. Gives what it printed as JSON or, if it refused, its message."""

    def run(*words):
        capsys.readouterr()
        failed = main([*map(str, words), "--json"])
        printed = capsys.readouterr()
        return printed.err if failed else json.loads(printed.out)

    return run


def only(split, examples):
    return [example for example in examples if example.split == split]


def figures(printed, names):
    return {name: [printed[name], *printed["intervals"][name]] for name in names}


def figures_of(estimates):
    return {name: [e.value, e.ci_low, e.ci_high] for name, e in estimates.items()}


@pytest.mark.parametrize("name", ["ear", "export", "solver_sft"])
def test_a_run_repeats_its_answers_and_figures(stored, command, name, tmp_path):
    run = Run(stored.run("ear" if name == "export" else name))
    if name == "solver_sft":
        rates = task_rates(only("test", read_problems(path := stored.problems)), run.predictions())
        expected = {f"{task}_{metric_name(task)}": rate.estimate for task, rate in rates.items()}
        assert set(TASKS) <= set(rates)
    else:
        expected = measure(only("test", read_examples(path := stored.examples)), run.predictions())
    model, out = stored.export if name == "export" else run.folder, tmp_path / "said.jsonl"
    printed = command("evaluate", path, "--model", model, "--out", out)
    assert read_predictions(out) == run.predictions()
    assert figures(printed, expected) == figures_of(expected)
    assert command("score", path, out) == printed
    assert "add --force" in command("evaluate", path, "--model", model, "--out", out)


def test_a_checkpoint_repeats_its_baseline_and_remotezero_its_rounds(stored, command, tmp_path):
    (made,) = (stored.profile / "models").iterdir()
    shutil.copytree(made, plain := tmp_path / "plain", ignore=shutil.ignore_patterns("run.json", "finished"))
    given = {"out": tmp_path / "out", "data": stored.examples, "backbone": str(plain), "image_tokens": 64}
    settings = load_settings(**given, box_frame=31, zero_rounds=1, zero_steps=1, grpo_generations=2)
    said = run_baseline(settings, data := prepare_data(settings)).predictions()
    assert any(prediction.entities for prediction in said)
    assert evaluate(made, stored.examples).predictions == said
    flags = "--image-tokens", 64, "--box-frame", 31, "--max-new-tokens", 32
    expected = measure(data.test, said)
    assert figures(command("evaluate", stored.examples, "--model", plain, *flags), expected) == figures_of(expected)

    last = run_rounds(settings, prepare_queries(settings))[-1]
    result = evaluate(last, stored.examples)
    assert result.predictions == last.predictions() != said
    assert measure(data.test, last.predictions(), grounding_tally).items() <= result.scores.items()


def test_a_checkpoint_is_asked_a_released_sets_own_request(stored, tmp_path, monkeypatch):
    (made,) = (stored.profile / "models").iterdir()
    shutil.copytree(made, plain := tmp_path / "plain", ignore=shutil.ignore_patterns("run.json", "finished"))
    examples = [e.model_copy(update={"request": "Find {query}."}) for e in only("test", read_examples(stored.examples))]
    write_records(path := tmp_path / "released.jsonl", examples)
    instructions, ask = [], Policy.ask
    monkeypatch.setattr(Policy, "ask", lambda policy, es: instructions.append(policy.instruction) or ask(policy, es))
    for given in ({}, {"instruction": "Mine."}):
        evaluate(plain, path, max_new_tokens=1, image_tokens=4, **given)
    assert instructions == ["Find {query}.", "Mine."]


def test_each_task_has_its_own_prompt_whatever_the_model_was_taught(stored, monkeypatch):
    asked, question = [], Policy.question
    monkeypatch.setattr(Policy, "question", lambda policy, query: asked.append(query) or question(policy, query))
    result = evaluate(stored.run("ear"), stored.problems)
    assert sorted(asked) == sorted(p.query + FORMATS[p.task] * (p.task != "grounding") for p in result.examples)
    asked.clear()
    result = evaluate(stored.run("solver_sft"), stored.examples, "val")
    assert asked == [example.query + FORMATS["grounding"] for example in result.examples]


@pytest.mark.parametrize("name", ["ear", "solver_sft"])
def test_ground_asks_each_task_as_evaluate_does(stored, command, name, tmp_path):
    (stored.run("ear") / "calibration.json").unlink()
    out, model = tmp_path / "found.jsonl", ["--model", stored.run(name)]
    assert main(list(map(str, ["ground", stored.problems, *model, "--split", "test", "--out", out]))) == 0
    found, said = read_predictions(out), evaluate(stored.run(name), stored.problems).predictions
    assert [(p.completion, p.entities) for p in found] == [(p.completion, p.entities) for p in said]
    assert command("score", stored.problems, out) == command("evaluate", stored.problems, *model)
    if name == "solver_sft":
        counting = next(p for p in only("test", read_problems(stored.problems)) if p.task == "counting")
        assert [p.answer for p in found if p.id == counting.id] == counting.answers
        question = Question(id="", image=counting.image, query=counting.query, task="counting")
        assert next(Grounder(stored.run(name), budget=4).ground_all([question])).answer == counting.answers[0]


def test_ground_sees_images_as_large_as_training_did_and_with_its_stretch(stored, command, tmp_path):
    """The model sees 128 px unscaled. These are 16-bit rasters of 400 px, which only one stretch shows as drawn."""
    larger, stretch = [], {"3 x uint16": {"bands": [], "nodata": [], "stretch": [0, 16 * 255]}}
    for example in read_examples(stored.examples):
        bands = np.asarray(Image.open(example.image).resize((400, 400)), np.uint16).transpose(2, 0, 1)
        raster = write_raster(example.image.with_suffix(".tif"), 16 * bands, crs=None)
        entities = remap_entities(example.entities, (0, 0, 128, 128), (0, 0, 400, 400))
        larger.append(example.model_copy(update={"image": raster, "entities": entities}))
    write_records(path := tmp_path / "large.jsonl", [e.model_copy(update={"rendering": stretch}) for e in larger])
    base = {"backbone": str(next((stored.profile / "models").iterdir())), "image_tokens": 64, "box_frame": 31}
    settings = load_settings(
        out=tmp_path / "out", data=path, **base, sft_epochs=1, sft_learning_rate=1e-4, sft_validations=1
    )
    run = run_sft(settings, prepare_data(settings))
    assert any(prediction.entities for prediction in run.predictions())
    assert load_policy(run.folder).predict(only("test", larger)) != run.predictions()  # each stretched by itself
    write_records(path, larger)  # now only the run knows the stretch
    export = tmp_path / "export"
    assert main(["export", str(run.folder), "--out", str(export)]) == 0
    shutil.rmtree(settings.folder / "data")
    for model in (run.folder, export):
        assert evaluate(model, path).predictions == run.predictions()
        out = tmp_path / f"{model.name}.jsonl"
        assert main(["ground", str(path), "--model", str(model), "--split", "test", "--out", str(out)]) == 0
        assert command("score", path, out) == command("evaluate", path, "--model", model)
        grounder = Grounder(model)
        alone = [grounder.ground(example.image, example.query) for example in only("test", larger)]
        assert [(r.windows, r.completion) for r in alone] == [(1, p.completion) for p in run.predictions()]
        assert grounder.side == 400


def test_an_export_is_refused_once_the_base_weights_have_changed(stored, tmp_path, capsys):
    (weights,) = stored.profile.glob("models/*/model.safetensors")
    shutil.copy(stored.export / weights.name, weights)
    assert main(["export", str(stored.run("ear")), "--out", str(tmp_path / "export")]) == 1
    assert "base model" in capsys.readouterr().err
    assert not (tmp_path / "export").exists()


def test_an_export_is_refused_if_training_diverged(stored, tmp_path, capsys):
    path = Run(stored.run("ear")).adapter / "adapter_model.safetensors"
    save_file({name: weight * np.nan for name, weight in load_file(path).items()}, path)
    assert main(["export", str(stored.run("ear")), "--out", str(tmp_path / "export")]) == 1
    assert "NaN or infinite" in capsys.readouterr().err
    assert not (tmp_path / "export").exists()


def test_a_forced_export_keeps_no_verifier_or_rule_of_an_earlier_one(stored, tmp_path):
    words = ["export", str(stored.run("ear")), "--out", str(out := tmp_path / "export"), "--force"]
    assert main(words) == 0
    clean = set(out.iterdir())
    for name in (LOOK, RULES_FILE, HEAD):
        (out / name).write_text("{}")
    assert main(words) == 0
    assert set(out.iterdir()) == clean


def test_a_run_and_its_data_are_not_moved_while_they_are_asked(stored, monkeypatch):
    refused, ask = [], Policy.ask

    def try_to_move(policy, examples):
        for folder in (stored.run("ear"), stored.examples.parent):
            with pytest.raises(InputError, match="Nothing was moved"):
                refuse_if_in_use(folder)
            refused.append(folder)
        return ask(policy, examples)

    monkeypatch.setattr(Policy, "ask", try_to_move)
    for name in ("evaluate", "ground"):
        refused.clear()
        assert main([name, str(stored.examples), "--model", str(stored.run("ear")), "--split", "val"]) == 0
        assert refused


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_predictions_saved_again_on_windows_score_the_same(stored, command, encoding, tmp_path):
    clean = stored.run("solver_sft") / "predictions.jsonl"
    text = clean.read_text(encoding="utf-8").replace("\n", " \n\n").replace("<think>", "<think>Déjà vu. ")
    (saved := tmp_path / "SAID.JSONL").write_text("\n" + text, encoding=encoding, newline="\r\n")
    assert command("score", stored.problems, saved) == command("score", stored.problems, clean)


def test_splits_are_pooled_only_when_asked(stored, command, tmp_path):
    examples = [example for example in read_examples(stored.examples) if example.entities]
    write_records(path := tmp_path / "e.jsonl", examples)
    said = [Prediction(id=e.id, entities=[] if e.split == "test" else e.entities) for e in examples]
    write_records(out := tmp_path / "p.jsonl", said)
    assert [command("score", path, out)[name] for name in ("mean", "splits")] == [0, ["test"]]
    assert command("score", path, out, "--split", "Train")["mean"] == 100
    right = len(examples) - len(only("test", examples))
    assert command("score", path, out, "--split", "all")["sub"] == pytest.approx(100 * right / len(examples))
    write_records(out, [prediction for prediction in said if prediction.entities])
    assert "train and val. Choose one with --split" in command("score", path, out)


def test_boxes_that_are_not_corners_are_refused(stored, command, tmp_path):
    def as_sizes(x1, y1, x2, y2):
        return x1, y1, x2 - x1, y2 - y1

    said = [json.loads(line) for line in (stored.run("ear") / "predictions.jsonl").read_text().splitlines()]
    for cause, change in {"[x, y, width, height]": as_sizes, "finite": lambda *box: (float("nan"), *box[1:])}.items():
        changed = (p | {"entities": [e | {"box": change(*e["box"])} for e in p["entities"]]} for p in said)
        (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, changed)))
        assert cause in command("score", stored.examples, path)


def test_a_loaded_model_is_refused_where_its_name_is_wanted(stored):
    with pytest.raises(gr.InputError, match=r"A Grounder cannot serve as a model\. Give the run"):
        gr.evaluate(gr.load(stored.run("ear")), stored.examples)


def test_refusals_name_the_cause(stored, command, tmp_path):
    write_records(path := tmp_path / "e.jsonl", only("val", read_examples(stored.examples)))
    ear = stored.run("ear")
    assert "no test examples. Choose another --split: it has val" in command("evaluate", path, "--model", ear)
    assert "does not exist" in command("evaluate", path, "--model", tmp_path / "typo")
    assert "with its own image_tokens" in command("evaluate", path, "--model", ear, "--image-tokens", 4)
    only("test", read_examples(stored.examples))[0].image.unlink()
    assert "is missing" in command("evaluate", stored.examples, "--model", ear)
