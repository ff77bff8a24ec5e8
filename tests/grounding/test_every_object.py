"""With stand-ins: a model that boxes the first bright square that it sees, and a verifier that likes white."""

import json

import numpy as np
import pytest
import torch
from contrastive_models import write_contrastive
from PIL import Image
from scipy import ndimage

from georeason.cli import main
from georeason.data.images import open_image
from georeason.data.turns import Turned
from georeason.geosolver.look.head import LookHead, target
from georeason.geosolver.look.verifier import SecondLook
from georeason.grounding.every_object import every_object, mended
from georeason.grounding.matches import WindowPrediction
from georeason.grounding.questions import unlabelled_examples
from georeason.grounding.window_examples import window_examples
from georeason.remotezero.contrastive import ContrastiveVerifier
from georeason.remotezero.reward import Verdict
from georeason.support.errors import InputError

CROWD = [(10, 10, 20, 20), (30, 10, 40, 20), (10, 30, 20, 40)]  # no window shows one of them alone
WHITE, RED = [*CROWD, (110, 60, 122, 72)], (230, 20, 240, 30)


def scene(white=WHITE):
    image = Image.new("RGB", (256, 128), "darkgreen")
    for box in white:
        image.paste("white", box)
    image.paste("red", RED)
    return image


def read(view, windows):
    found = []
    for x, y, *_ in windows:
        parts = ndimage.find_objects(ndimage.label(np.asarray(view.crop((x, y, x + 64, y + 64)))[..., 0] > 200)[0])
        boxes = [(x + across.start, y + down.start, x + across.stop, y + down.stop) for down, across in parts]
        entities = [{"role": role, "box": box} for role, box in zip(("subject", "object"), boxes, strict=False)]
        found.append(WindowPrediction((x, y, x + 64, y + 64), entities, 1.0, ""))
    return found


def likes_white(crops, _):
    return [Verdict(9, 1) if np.asarray(crop).min(-1).max() > 250 else Verdict(1, 9) for crop in crops]


def test_a_crowd_is_found_one_by_one_and_a_look_alike_is_refused():
    _, found = every_object(Turned(image := scene(), 0), 64, "it", read, likes_white)
    assert sorted(entity["box"] for match in found for entity in match.entities) == sorted(WHITE)
    assert {match.confidence for match in found} == {0.9}
    assert image == scene()

    _, [doubted] = every_object(Turned(scene([]), 0), 64, "it", read, likes_white)
    assert (doubted.extent, doubted.confidence) == (RED, 0.1)


def test_a_second_look_moves_each_box_onto_its_object_and_joins_those_of_one():
    def crops(boxes):
        """It knows the white part of a chip."""
        return torch.tensor([target(box, chip.getchannel("B").getbbox()) for chip, box in boxes]), 1

    head, truths = LookHead(1, 1), [(0, 0, 20, 12), (110, 60, 130, 72)]
    head.expected = lambda features, _: features.tolist()
    drawn = [(2, 2, 14, 10), (110, 60, 120, 72), (120, 60, 130, 72)]
    found = [WindowPrediction((0, 0, 64, 64), [{"role": "subject", "box": box}], 0.9, "") for box in drawn]
    view, look = Turned(scene(truths), 0), SecondLook(crops, head)
    assert [match.extent for match in mended(found, view, 64, "it", look)] == [
        pytest.approx(b, abs=0.01) for b in truths
    ]
    assert mended([], view, 64, "it", look) == []


def test_scenes_become_windows_of_which_a_verifier_keeps_some(tmp_path, monkeypatch):
    monkeypatch.setenv("GEOREASON_CACHE", str(tmp_path / "cache"))
    scene().save(tmp_path / "a.png")
    examples = unlabelled_examples(tmp_path / "a.png", ["it"])
    windows = window_examples(examples, 64)
    assert [e.id for e in windows] == [f"a.png@{at}" for at in ("0-0", "64-0", "192-0", "64-64")]  # the rest are blank
    assert open_image(windows[2].image).tobytes() == scene().crop((192, 0, 256, 64)).tobytes()
    assert {(e.scene, e.unlabelled) for e in windows} == {(examples[0].scene, True)}

    monkeypatch.setattr(ContrastiveVerifier, "__call__", staticmethod(likes_white))
    assert window_examples(examples, 64, write_contrastive(tmp_path / "clip")) == [*windows[:2], windows[3]]
    with pytest.raises(InputError, match="window"):
        window_examples(examples, 1)


def test_every_match_is_scored_against_the_labels_of_its_querys_class(tmp_path, capsys):
    scene().save(image := tmp_path / "a.png")
    rows = [("fishing boat", box) for box in WHITE] + [("boat", RED)]
    lines = (f"a.png,{name},{','.join(map(str, box))}" for name, box in rows)
    (labels := tmp_path / "boxes.csv").write_text("\n".join(["image,label,xmin,ymin,xmax,ymax", *lines]))

    def score(query, path=image):
        said = [WHITE[0], WHITE[0], (30, 10, 40, 28), RED, (10, 30, 20, 55)]  # right, a repeat, loose, other, too loose
        best, *others = ({"entities": [{"role": "subject", "box": box}]} for box in said)
        result = best | {"id": "1", "image": str(path), "query": query, "found": True, "others": others}
        (found := tmp_path / "found.jsonl").write_text(json.dumps(result))
        return main(["score", str(labels), str(found), "--labels", "csv", "--json"])

    assert score("The fishing boats") == 0
    scores = json.loads(capsys.readouterr().out)
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx([200 / 5, 200 / 4, 400 / 9])
    assert score("the bridge") == score("the boat", tmp_path / "b.png") == 1
    errors = capsys.readouterr().err
    assert "names no class" in errors
    assert "has no labels for" in errors
