"""The command, on a real run whose model is told what to write: the box of the white pixels, or none."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from contrastive_models import write_contrastive
from peft import PeftModel
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from support import noise, pixel_box, write_raster

from georeason.cli import main
from georeason.data.answers import parse_answer
from georeason.data.boxes import iou
from georeason.data.examples import Example, read_predictions, write_records
from georeason.data.images import open_image
from georeason.data.masks import decode, extent
from georeason.engine import Rollout
from georeason.engine.policy import Policy
from georeason.grounding import grounder, window_predictor
from georeason.grounding.grounder import Grounder
from georeason.grounding.results import Question
from georeason.pipeline.data import prepare_data
from georeason.pipeline.ear import run_sft
from georeason.pipeline.models import load_policy
from georeason.pipeline.report import write_page
from georeason.remotezero.contrastive import ContrastiveVerifier
from georeason.remotezero.reward import Verdict
from georeason.runs.folders import Run
from georeason.settings import load_settings
from georeason.support.files import held

pytestmark = pytest.mark.slow

BOX, HOSTILE = (24, 40, 56, 72), '=1+<script>alert("x")</script>\x1b[2J'


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return load_settings(out=tmp_path_factory.mktemp("run"), sft_epochs=1, sft_validations=1, report_to="tensorboard")


@pytest.fixture(scope="module")
def run(settings):
    return run_sft(settings, prepare_data(settings))


@pytest.fixture
def asked(monkeypatch):
    """The images that the model has been asked about."""
    images, ask = [], Policy.ask

    def ask_and_answer(policy, examples):
        for example, start in zip(examples, ask(policy, examples), strict=True):
            images.append(example.image)
            box = extent(np.asarray(open_image(example.image)).min(-1) > 250)
            entities = policy.in_frame([{"role": "subject", "box": box}] if box else [], start.tree.view)
            yield start.extend(policy.answer_tokens(entities, HOSTILE))

    def grow(backbone, answers, *_):
        return [Rollout(answer.start, answer.leaf, [-0.1], [0.0], True) for answer in answers]

    monkeypatch.setattr(Policy, "ask", ask_and_answer)
    monkeypatch.setattr(window_predictor, "grow", grow)
    return images


def scene(*boxes, size=(128, 128)):
    image = noise(size).point(lambda value: value // 2)
    for box in boxes:
        image.paste("white", box)
    return image


def ground(run, *words):
    return main(["ground", *map(str, words), "--model", str(run.folder)])


def test_the_real_model_answers_as_its_run_did(run, settings, capsys):
    example = prepare_data(settings).test[0]
    capsys.readouterr()
    assert ground(run, example.image, example.query, "--json") == 0
    said = json.loads(capsys.readouterr().out)
    assert said["completion"] == run.predictions()[0].completion
    assert (said["found"] is None) == (not parse_answer(said["completion"]).parsed)
    assert Grounder(run.folder, budget=3, window=64).ground(example.image, example.query).windows >= 9


def test_a_tile_with_a_picture_and_not_here(run, asked, tmp_path, capsys):
    scene(BOX).save(tmp_path / "a.png")
    scene().save(tmp_path / "b.png")
    assert ground(run, tmp_path / "a.png", "the ship", "--picture", tmp_path / "p.png", "--budget", 3) == 0
    printed = capsys.readouterr().out
    assert "subject [25, 41, 58, 70]" in printed
    assert "\x1b" not in printed
    assert (255, 45, 149) in {colour for _, colour in Image.open(tmp_path / "p.png").getcolors(10**6)}
    assert (
        ground(run, tmp_path / "b.png", "the ship") == ground(run, tmp_path / "a.png", "it", "--threshold", 0.95) == 0
    )
    assert capsys.readouterr().out.count("not here") == 2


def test_a_search_is_greedy_until_validation_data_shows_that_a_rule_helps(run, asked, tmp_path, monkeypatch, capsys):
    run, right = Run(shutil.copytree(run.folder, tmp_path / "runs" / "tiny" / "sft")), window_predictor.grow

    def greedy_is_wrong(backbone, answers, sampling, seeds):
        wrong = [{"role": "subject", "box": (20, 1, 30, 9)}]
        tokens = Policy(backbone, 0).answer_tokens(wrong, "")
        pairs = zip(answers, seeds, strict=True)
        return right(backbone, [answer if seed else answer.start.extend(tokens) for answer, seed in pairs])

    def found(*words):
        capsys.readouterr()
        assert ground(run, tmp_path / "0.png", "the ship", "--json", "--budget", 3, *words) == 0
        said, notice = capsys.readouterr()
        return iou(json.loads(said)["entities"][0]["box"], BOX) > 0.5, "georeason calibrate" in notice

    monkeypatch.setattr(window_predictor, "grow", greedy_is_wrong)
    fields = {"split": "val", "query": "the ship", "entities": [{"role": "subject", "box": BOX}]}
    examples = [Example(id=str(number), image=tmp_path / f"{number}.png", **fields) for number in range(10)]
    for example in examples:
        scene(BOX).save(example.image)
    write_records(path := tmp_path / "examples.jsonl", examples)
    assert (found(), found("--rule", "self_consistency")) == ((False, True), (True, False))
    assert main(["calibrate", str(path), "--model", str(run.folder), "--budget", "3"]) == 0
    assert "For grounding, the rule is self_consistency" in capsys.readouterr().out
    assert (found(), found("--rule", "greedy")) == ((True, False), (False, False))
    assert ground(run, tmp_path / "0.png", "it", "--budget", 3, "--rule", "second_look") == 1
    assert "reads a second look" in capsys.readouterr().err


def test_a_large_raster_gives_each_object_once_in_geojson(run, asked, tmp_path, monkeypatch):
    class Segmenter:
        def __init__(self, _):
            self.masks = lambda image, boxes: [np.asarray(image).min(-1) > 250 for _ in boxes]

    monkeypatch.setattr(grounder, "Segmenter", Segmenter)
    boxes = [(110, 120, 142, 150), (400, 300, 430, 330)]
    bands = np.asarray(scene(*boxes, size=(700, 400))).transpose(2, 0, 1).copy()
    bands[..., 500:] = 0
    path = write_raster(tmp_path / "a.tif", bands, "rotated")
    assert ground(run, path, HOSTILE, "--all", "--masks", "--threshold", 0.4, "--out", tmp_path / "r.geojson") == 0
    collection = json.loads((tmp_path / "r.geojson").read_text())
    assert set(collection) == {"type", "features"}
    for shape, least in (("box", 0.8), ("mask", 0.99)):
        features = [feature for feature in collection["features"] if feature["properties"]["shape"] == shape]
        found = sorted(pixel_box(path, feature["geometry"]) for feature in features)
        assert min(iou(*pair) for pair in zip(found, boxes, strict=True)) > least, found
        assert {(f["properties"]["role"], f["properties"]["query"]) for f in features} == {("subject", HOSTILE)}
    assert extent(decode(Grounder(run.folder, masks=True).ground(path, "it").mask_rle)) in boxes


def test_a_south_up_raster_is_shown_north_up_and_answered_in_its_own_pixels(run, asked, tmp_path, monkeypatch):
    seen, ask = [], Policy.ask
    monkeypatch.setattr(
        Policy, "ask", lambda policy, es: seen.extend(open_image(e.image) for e in es) or ask(policy, es)
    )
    for size in ((128, 128), (300, 200)):
        path = write_raster(tmp_path / "a.tif", np.asarray(scene(BOX, size=size)).transpose(2, 0, 1), "south_up")
        assert iou(Grounder(run.folder).ground(path, "it").entities[0]["box"], BOX) > 0.75
    assert np.array_equal(seen[0], np.asarray(scene(BOX))[::-1])


def test_a_changed_image_is_asked_again_and_the_rest_resume(run, asked, tmp_path, capsys, monkeypatch):
    for name in "ab":
        scene(BOX).save(tmp_path / f"{name}.png")
    words = "the ship", "--out", (out := tmp_path / "r.jsonl"), "--picture", tmp_path
    assert ground(run, tmp_path, *words) == 0
    scene().save(tmp_path / "a.png")
    (tmp_path / "b.png").touch()
    asked.clear()
    monkeypatch.chdir(tmp_path)
    assert ground(run, ".", *words) == 0
    assert [path.name for path in asked] == ["a.png"]
    assert [(prediction.id, prediction.found) for prediction in read_predictions(out)] == [
        ("a.png", False),
        ("b.png", True),
    ]

    assert ground(run, ".", *words, "--budget", 2) == 1
    assert "another model, threshold, option" in capsys.readouterr().err
    (tmp_path / "b.png").unlink()
    assert ground(run, ".", *words) == 1
    assert "holds answers to 1 queries that this command does not ask" in capsys.readouterr().err


def test_a_photo_is_decoded_once_for_all_its_queries(run, tmp_path, monkeypatch):
    scene(size=(400, 300)).save(photo := tmp_path / "a.jpg")
    decoded, load = [], JpegImageFile.load_read
    monkeypatch.setattr(JpegImageFile, "load_read", lambda image, size: decoded.append(image) or load(image, size))
    for window, count in ((512, 200), (380, 5)):
        decoded.clear()
        questions = [Question(id=number, image=photo, query=f"ship {number}") for number in range(count)]
        assert len(list(Grounder(run.folder, window=window).ground_all(questions))) == count
        assert len(set(map(id, decoded))) == 1


def test_a_query_of_too_many_tokens_is_refused(run, tmp_path, capsys):
    scene().save(image := tmp_path / "a.png")
    assert ground(run, image, "x" * 5000) == 1
    assert "5,000 tokens, over 4,096" in capsys.readouterr().err


def test_asking_reads_an_untrained_models_way_of_writing_a_box(run, tmp_path, monkeypatch):
    scene().save(image := tmp_path / "a.png")
    monkeypatch.setattr(Policy, "completion", lambda *_: '```json\n[{"bbox_2d": [0, 0, 31, 31], "label": "ship"}]\n```')
    assert Grounder(run.folder).ground(image, "it").entities == [{"role": "subject", "box": (0, 0, 128, 128)}]


def test_a_folder_goes_on_past_a_bad_image_and_resumes(run, asked, tmp_path, capsys):
    (folder := tmp_path / "images").mkdir()
    for name in "abcd":
        scene(BOX).save(folder / f"{name}.png")
    (folder / "b.png").write_bytes((folder / "b.png").read_bytes()[:300])
    words = folder, "the ship", "--out", (out := tmp_path / "r.jsonl"), "--picture", folder / "pictures"
    assert ground(run, *words) == 1
    assert "b.png cannot be read" in capsys.readouterr().err
    assert [prediction.id for prediction in read_predictions(out)] == ["a.png", "c.png", "d.png"]

    scene().save(folder / "b.png")
    with (tmp_path / ".r.jsonl.journal").open("a") as journal:
        journal.write('\n{"key": "cut sh')
    asked.clear()
    assert ground(run, *words) == 0
    assert (len(asked), [prediction.found for prediction in read_predictions(out)]) == (1, [True, False, True, True])

    before = out.read_text()
    assert ground(run, folder, "another query", "--out", out) == 1
    with held(out, ""):
        assert ground(run, *words) == 1
    out.write_text(before + "my own line\n")
    assert ground(run, *words) == 1
    assert out.read_text().endswith("my own line\n")
    assert ground(run, *words, "--force") == 0
    assert out.read_text() == before


def test_files_of_queries_calibration_and_scoring(run, asked, tmp_path, capsys, monkeypatch):
    shutil.copytree(run.profile_folder, tmp_path / "copy")
    run = replace(run, folder=tmp_path / "copy" / run.folder.relative_to(run.profile_folder))
    scene(BOX).save(tmp_path / "ship.png")
    scene((0, 0, 8, 8)).save(tmp_path / "speck.png")
    place = window_predictor._placed

    def doubting_specks(*given):
        prediction = place(*given)
        return replace(prediction, confidence=prediction.entities[0]["box"][2] / 100)

    monkeypatch.setattr(window_predictor, "_placed", doubting_specks)
    truths = {"ship": [{"role": "subject", "box": BOX}], "speck": []}
    examples = [
        Example(id=n, image=tmp_path / f"{n}.png", query="it", split="val", entities=e) for n, e in truths.items()
    ]
    write_records(path := tmp_path / "e.jsonl", examples)
    assert main(["calibrate", str(path), "--model", str(run.folder)]) == 0
    assert "refuses 100.0% of 1" in capsys.readouterr().out
    assert ground(run, path, "--out", tmp_path / "r.jsonl") == 0
    assert main(["score", str(path), str(tmp_path / "r.jsonl"), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (scores["sub"], scores["no_target"]) == (100, 100)

    (tmp_path / "q.CSV").write_text('\ufeffMy queries\r\nQuery;Image\r\n\r\n"a; b";ship.png\r\nc;speck.png\r\n')
    assert ground(run, tmp_path / "q.CSV", "--json") == 0
    said = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(result["query"], result["found"]) for result in said] == [("a; b", True), ("c", False)]


def test_refusals_name_the_cause_and_come_before_torch(run, tmp_path):
    scene().save(image := tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes(image.read_bytes()[:300])
    (tmp_path / "deep.jsonl").write_text('{"image": ' + "[" * 10**5)
    (tmp_path / "long.jsonl").write_text('{"query": "' + "x" * 2**25)
    Image.new("1", (13000, 13000)).save(tmp_path / "huge.png")
    model = ["--model", run.folder]
    cases = {
        "has no georeference": [
            image,
            "it",
            *model,
            "--out",
            tmp_path / "r.geojson",
        ],
        "truncated": [tmp_path / "cut.png", "it", *model],
        "over 144,000,000 pixels": [tmp_path / "huge.png", "it", *model],
        "holds no model": [image, "it", "--model", run.profile_folder / "data"],
        "is not a run": [image, "it", "--model", tmp_path],
        "line 1: Invalid JSON: recursion limit": [tmp_path / "deep.jsonl", *model],
        "line 1 has over 16,777,216 characters": [tmp_path / "long.jsonl", *model],
        "at most 20000 characters": [image, "x" * 128_000, *model],
        "Say what to find": [image, " ", *model],
        "budget": [image, "it", *model, "--budget", 0],
        "is an input": [image, "it", *model, "--picture", image, "--force"],
    }
    commands = json.dumps([["ground", *map(str, words)] for words in cases.values()])
    script = "import json, sys; from georeason.cli import main; assert all(map(main, json.load(sys.stdin)))"
    script += "; assert 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", script], input=commands, check=True, capture_output=True, text=True)
    for cause, line in zip(cases, printed.stderr.splitlines(), strict=True):
        assert cause in line


def test_plain_peft_and_the_export_both_give_the_runs_model(run, settings, tmp_path):
    data, out = prepare_data(settings), tmp_path / "shared"
    assert main(["export", str(run.folder), "--out", str(out)]) == 0
    assert load_policy(out).predict(data.test) == run.predictions()
    base = hf.AutoModelForImageTextToText.from_pretrained(run.profile_folder / run.record["inputs"]["checkpoint"])
    ids = torch.arange(5, 30)[None]
    before = base(input_ids=ids).logits
    adapted = PeftModel.from_pretrained(base, run.adapter)(input_ids=ids).logits
    assert torch.allclose(hf.AutoModelForImageTextToText.from_pretrained(out)(input_ids=ids).logits, adapted, atol=1e-4)
    assert not torch.allclose(before, adapted, atol=1e-2)
    card = (out / "README.md").read_text()
    assert all(part in card for part in ("Locate the subject", "from 0 to 31", "generated scenes", "| mean"))
    assert not [
        path for path in out.iterdir() if path.suffix == ".bin" or str(settings.out).encode() in path.read_bytes()
    ]
    assert main(["export", str(run.folder), "--out", str(out)]) == 1


def test_the_page_is_whole_and_keeps_text_as_text(run, settings, tmp_path):
    import pandas as pd

    from georeason.evaluation.tables import write_table

    assert list(run.folder.glob("tensorboard/events*"))
    shutil.copytree(settings.folder, tmp_path / "smoke")
    copy, said = settings.model_copy(update={"out": tmp_path}), run.predictions()
    path = copy.folder / run.folder.relative_to(settings.folder) / "predictions.jsonl"
    write_records(path, [prediction.model_copy(update={"completion": HOSTILE}) for prediction in said])
    write_table(pd.DataFrame({"variant": [HOSTILE]}), copy.folder / "tables", "mine", HOSTILE)
    (copy.folder / "figures").mkdir()
    scene().save(copy.folder / "figures" / "mine.png")
    page = write_page(copy).read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;") == 2 + 6
    assert page.count("src=") == page.count('src="data:image/png') == 1
    assert "sft_learning_rate" in page


def test_a_verifier_decides_which_matches_count(run, asked, tmp_path, capsys, monkeypatch):
    boxes, clip = [(20, 20, 52, 52), (200, 70, 232, 102)], write_contrastive(tmp_path / "clip")
    scene(*boxes, size=(256, 128)).save(image := tmp_path / "a.png")
    for yes, expected in ((0.9, boxes), (0.4, [])):
        monkeypatch.setattr(ContrastiveVerifier, "__call__", lambda _, cs, __, p=yes: [Verdict(p, 1 - p)] * len(cs))
        result = Grounder(run.folder, all=True, verifier=clip).ground(image, "it")
        found = sorted(match.entities[0]["box"] for match in result.matches)
        assert all(iou(*pair) > 0.7 for pair in zip(found, expected, strict=True))
        assert result.found is bool(expected)
    assert ground(run, image, "it", "--verifier", clip) == 1
    assert "give both --all and --verifier" in capsys.readouterr().err
