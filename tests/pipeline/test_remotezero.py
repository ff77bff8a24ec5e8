import json
import math
import random

import numpy as np
import pytest
import torch
from contrastive_models import write_contrastive
from safetensors.torch import load_file
from support import tiny_backbone

from georeason.backbones import load_backbone
from georeason.cli import main
from georeason.data.answers import boxes_of, parse_answer
from georeason.data.boxes import area
from georeason.data.examples import read_examples
from georeason.data.masks import encode
from georeason.demo.model import untrained
from georeason.engine import hidden_states
from georeason.engine.policy import Policy
from georeason.evaluation.metrics import grounding_tally, measure
from georeason.pipeline import models
from georeason.pipeline.data import prepare_data
from georeason.pipeline.models import load_policy
from georeason.pipeline.remotezero import studies as reward_studies
from georeason.pipeline.remotezero.labelling import best_answers
from georeason.pipeline.remotezero.queries import prepare_queries
from georeason.pipeline.remotezero.rounds import run_rounds
from georeason.remotezero.contrastive import ContrastiveVerifier
from georeason.remotezero.figures import draw_rounds
from georeason.remotezero.reward import Verdict
from georeason.remotezero.rounds import probe
from georeason.remotezero.tables import round_tables, segmentation, tightness
from georeason.remotezero.verifiers import LocalVerifier
from georeason.runs import stages
from georeason.runs.reach import Reached
from georeason.settings import load_settings
from georeason.support.errors import InputError
from georeason.support.files import digest, read_json
from georeason.train.method import Method

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pointer(tmp_path_factory):
    """Settings for a tiny model that writes boxes, and the records of some queries."""
    folder = tmp_path_factory.mktemp("pointer")
    queries, backbone = prepare_queries(load_settings(out=folder)), untrained()
    policy = Policy(backbone, 32, "Find")
    optimizer = torch.optim.Adam(backbone.model.get_decoder().requires_grad_().parameters(), 0.01)
    optimizer.add_param_group({"params": backbone.head.requires_grad_().parameters()})
    for _ in range(30):
        nodes = [node for answer in policy.targets(queries.train) for node in answer.nodes]
        logits = backbone.head(hidden_states(backbone, [node.parent for node in nodes]))
        torch.nn.functional.cross_entropy(logits, torch.tensor([n.tree.tokens[n.at] for n in nodes])).backward()
        optimizer.step()
        optimizer.zero_grad()
    backbone.model.save_pretrained(folder / "model")
    backbone.processor.save_pretrained(folder / "model")
    given = {"backbone": folder / "model", "box_frame": 31, "zero_instruction": "Find", "grpo_learning_rate": 0.01}
    given |= {"grpo_temperature": 1.3, "zero_steps": 3}  # so that a group's boxes differ
    return given, [example.model_dump(mode="json") for example in queries.train + queries.test]


def rounds(given, records, folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "queries.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = load_settings(**given | changes, out=folder, data=folder / "queries.jsonl")
    data = prepare_queries(settings)
    return settings, data, run_rounds(settings, data)


def weights(run):
    return torch.cat([w.flatten() for _, w in sorted(load_file(run.adapter / "adapter_model.safetensors").items())])


def test_labels_scrambled_or_absent_leave_the_weights_unchanged(pointer, tmp_path):
    given, records = pointer
    answers = random.Random(0).sample([record["entities"] for record in records], len(records))
    scrambled = [record | {"entities": entities} for record, entities in zip(records, answers, strict=True)]
    absent = [{name: value for name, value in record.items() if name != "entities"} for record in records]
    *_, labelled = rounds(given, records, tmp_path / "a")
    assert (weights(labelled[2]) - weights(labelled[1])).abs().max() > 1e-3
    for name, changed in {"b": scrambled, "c": absent}.items():
        settings, data, runs = rounds(given, changed, tmp_path / name)
        torch.testing.assert_close(weights(runs[2]), weights(labelled[2]), atol=1e-4, rtol=0)
    assert "confidence_on_random_crops" in round_tables(settings, runs, data.test)["remotezero_drift"][0].to_csv()
    assert load_policy(runs[2].folder).predict(data.test) == runs[2].predictions()
    with pytest.raises(InputError, match="has no boxes"):
        prepare_data(settings)


def test_rounds_resume_hold_one_model_and_evolve_their_verifier(pointer, tmp_path, monkeypatch):
    loads, load = [], models.load_backbone
    monkeypatch.setattr(models, "load_backbone", lambda *args: loads.append(args) or load(*args))
    monkeypatch.setattr(stages, "reach", lambda *_: Reached([], {}, []))  # `loads` grows, and would count as an edit
    monkeypatch.setattr("georeason.remotezero.method.load_backbone", None)
    *_, unbroken = rounds(*pointer, tmp_path / "a")
    assert len(loads) == len(unbroken)  # one for each stage: its verifier and KL reference are adapters on that
    rounds(*pointer, tmp_path / "b", zero_rounds=1)
    *_, resumed = rounds(*pointer, tmp_path / "b")
    torch.testing.assert_close(weights(resumed[2]), weights(unbroken[2]), atol=1e-4, rtol=0)

    *_, fixed = rounds(*pointer, tmp_path / "a", ablation="fixed_verifier")
    first, evolved, kept = (read_json(run.folder / "drift.json")["confidences"] for run in (*unbroken[1:], fixed[2]))
    assert kept == pytest.approx(first, abs=1e-5)
    assert evolved != pytest.approx(first, abs=1e-3)


def test_the_notebook_runs_on_training_queries_alone(notebooks_in_process, pointer, tmp_path):
    given, records = pointer
    lines = [
        {name: record[name] for name in ("id", "image", "task", "query")} | {"split": "train"} for record in records
    ]
    (data := tmp_path / "queries.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert (
        main(["reproduce", "remotezero", f"data={data}", f"out={tmp_path}", *(f"{k}={v}" for k, v in given.items())])
        == 0
    )
    assert (tmp_path / "smoke" / "runs" / "model" / "round2" / "adapter").exists()
    assert main(["export", str(data), "--out", str(tmp_path / "chats")]) == 1


def test_a_verifier_that_says_yes_to_everything_is_caught(tmp_path, capsys):
    examples = prepare_queries(load_settings(out=tmp_path)).train
    probe(lambda crops, _: [Verdict(0.01, 0.0001)] * len(crops), examples, 3)
    printed = capsys.readouterr().out
    assert "says yes to nearly everything" in printed
    assert "hold only 1.0%" in printed


def test_a_growing_set_and_another_model_as_the_first_verifier(pointer, tmp_path):
    other = tiny_backbone("internvl")
    other.model.save_pretrained(tmp_path / "other")
    other.processor.save_pretrained(tmp_path / "other")
    changes = {"ablation": "growing_data", "zero_steps": None, "verifier": str(tmp_path / "other")}
    _, data, runs = rounds(*pointer, tmp_path, **changes)
    assert [len(run.log) for run in runs[1:]] == [3, 6]  # 12 and then 24 queries, four to a step
    assert runs[2].inputs["verifier_model"] == runs[1].inputs["verifier_model"]  # the tables compare last rounds
    probes = sorted(data.train, key=lambda example: digest(example.id))
    expected = probe(LocalVerifier(load_backbone(changes["verifier"], 841)), probes, 1)["confidences"]
    assert read_json(runs[1].folder / "drift.json")["confidences"] == pytest.approx(expected, abs=1e-4)


def test_the_tight_reward_trains_the_last_rounds_and_boxes_become_masks(pointer, tmp_path, monkeypatch):
    class Rectangles:
        """Stands in for SAM 2: a box's mask is the box."""

        def __init__(self, *_):
            pass

        def fits(self, image, boxes):
            return [1 / (1 + area(box) / 400) for box in boxes]

        def masks(self, image, boxes):
            return [filled(box) for box in boxes]

    def filled(box):
        mask, (x1, y1, x2, y2) = np.zeros((128, 128), dtype=bool), map(round, box)
        mask[y1:y2, x1:x2] = True
        return mask

    monkeypatch.setattr("georeason.remotezero.method.Segmenter", Rectangles)
    given, records = pointer
    given = given | {"segmenter": given["backbone"]}
    records = [record | {"mask_rle": encode(filled(record["entities"][0]["box"]))} for record in records]
    *_, standard = rounds(given, records, tmp_path)
    settings, data, runs = rounds(given, records, tmp_path, ablation="tight_reward", tight_rounds=1)
    assert runs[1].key == standard[1].key
    assert (weights(runs[2]) - weights(standard[2])).abs().max() > 1e-3
    assert "tight_reward_minus_standard" in round_tables(settings, runs, data.test)["remotezero_ablations"][0].to_csv()

    masks = segmentation(reward_studies.run_segmentation(settings, data, runs), runs, data.test)
    scores = masks.set_index(["variant", "metric"])["value"]
    assert scores["true_boxes", "mask_miou"] == 100
    boxes = measure(data.test, runs[2].predictions(), grounding_tally)["giou"].value
    assert scores["round2", "mask_miou"] == pytest.approx(boxes, abs=2)
    wins = tightness(reward_studies.run_perturbations(settings, data)).set_index(["variant", "task", "metric"])["value"]
    assert wins["tight", "oversized", "win_rate"] > wins["tight", "undersized", "win_rate"]


def test_imitation_learns_the_best_boxes_of_a_contrastive_verifier_and_reads_no_label(pointer, tmp_path):
    (given, records), clip = pointer, write_contrastive(tmp_path / "clip")
    changes = {"verifier": clip, "zero_update": "imitation", "zero_rounds": 1, "zero_least_reward": 0}
    _, data, runs = rounds(given, records, tmp_path / "a", **changes)
    examples = sorted(data.train, key=lambda example: digest(example.id))
    expected = probe(ContrastiveVerifier(clip, [example.query for example in examples]), examples, 1)["confidences"]
    assert read_json(runs[1].folder / "drift.json")["confidences"] == pytest.approx(expected, abs=1e-5)
    taught = read_examples(runs[1].folder / "best_answers.jsonl")
    assert 0 < len(taught) <= 12  # three steps of four queries
    assert len(runs[1].log) == 2 * math.ceil(len({example.image for example in taught}) / 8)
    assert draw_rounds(runs, data.test, "").axes[3].get_title() == "loss"

    absent = [{name: value for name, value in record.items() if name != "entities"} for record in records]
    *_, unlabelled = rounds(given, absent, tmp_path / "b", **changes)
    torch.testing.assert_close(weights(unlabelled[1]), weights(runs[1]), atol=1e-4, rtol=0)

    offered = {}

    def large(completions, id, entities, **_):
        assert not any(entities)
        areas = [sum(map(area, boxes_of(parse_answer(c[0]["content"]).entities, "subject")[:1])) for c in completions]
        for name, size in zip(id, areas, strict=True):
            offered.setdefault(name, []).append(size)
        return areas

    best = best_answers(runs[0], data.train[:4], Method(rewards=[large]), grpo_temperature=1.3)
    assert any(len(set(areas)) > 1 for areas in offered.values())
    assert {e.id: area(e.entities[0]["box"]) * (31 / 128) ** 2 for e in best} == pytest.approx(
        {name: max(areas) for name, areas in offered.items()}, rel=0.01
    )
    with pytest.raises(InputError, match="earned more than zero_least_reward"):
        best_answers(runs[0], data.train[:1], Method(rewards=[large]), zero_least_reward=1e9)


def test_the_command_trains_on_windows_by_imitation_or_among_rivals(pointer, tmp_path, monkeypatch):
    (given, records), rivals = pointer, []
    monkeypatch.setenv("GEOREASON_CACHE", str(tmp_path / "cache"))
    judge = ContrastiveVerifier.__call__
    monkeypatch.setattr(
        ContrastiveVerifier, "__call__", lambda self, *given: rivals.append(self.rivals[:2]) or judge(self, *given)
    )
    monkeypatch.setattr(stages, "reach", lambda *_: Reached([], {}, []))  # `rivals` grows, and would count as an edit
    monkeypatch.setattr("georeason.grounding.window_examples.PASSES", 0)
    asked = sorted({record["query"] for record in records})[:2]
    (queries := tmp_path / "queries.txt").write_text("\n".join(asked))
    start = rounds(given, records[:2], tmp_path / "start", zero_rounds=1, zero_steps=1)[2][0].folder
    clip = write_contrastive(tmp_path / "clip")
    words = ["train", records[0]["image"], "--queries", str(queries), "--method", "remotezero", "--model", str(start)]
    words += [f"verifier={clip}", "--out"]
    assert (
        main([*words, str(tmp_path / "a"), "--window", "64", "--imitate", "zero_least_reward=0", "sft_epochs=1"]) == 0
    )
    taught = read_examples(tmp_path / "a" / "examples.jsonl")
    assert {(e.query in asked, "@" in e.id, len(e.entities)) for e in taught} == {(True, True, 1)}
    rivals.clear()
    assert main([*words, str(tmp_path / "b"), "grpo_steps=1"]) == 0
    assert rivals == [asked]
    assert main([*words, str(tmp_path / "c"), "--imitate", "grpo_steps=1"]) == 1
