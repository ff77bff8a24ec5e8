"""`make check` against a tiny model that has learnt to name and point at the probes, from 0 to 1000."""

import pytest
import torch

from georeason.backbones import Frame, wrap
from georeason.backbones.tiny import random_model
from georeason.cli import main
from georeason.engine import Tree, hidden_states
from georeason.pipeline import checks
from georeason.pipeline.checks import COLOUR_QUESTION, PROBES, CheckFailed, check_frame, check_sight, probe
from georeason.policy import Policy

REPLIES = {"red": "[700,95,900,429]", "green": "[400,595,600,929]", "blue": "[743,571,957,929]"}


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    pieces = [
        *PROBES,
        *REPLIES.values(),
        COLOUR_QUESTION,
        "Locate the ",
        ", and output its bbox coordinates in JSON format.",
    ]
    backbone = wrap(*random_model("qwen3_vl", pieces, {"initializer_range": 0.1}, {"initializer_range": 0.1}), 16)
    policy, optimizer = Policy(backbone, 4, ""), torch.optim.Adam(backbone.model.requires_grad_().parameters(), 3e-3)
    for _ in range(150):
        nodes = []
        for colour, view in zip(PROBES, backbone.see([probe(colour) for colour in PROBES]), strict=True):
            root = Tree(policy.lead, view).root
            lessons = {
                COLOUR_QUESTION: colour,
                backbone.pointing_request.format(f"the {colour} square"): REPLIES[colour],
            }
            for question, reply in lessons.items():
                answer = [*backbone.encode_text(reply), backbone.stop_tokens[0]]
                nodes += root.extend(policy.question(question)).leaf.extend(answer).nodes
        logits = backbone.head(hidden_states(backbone, [node.parent for node in nodes]))
        torch.nn.functional.cross_entropy(logits, torch.tensor([n.tree.tokens[n.at] for n in nodes])).backward()
        optimizer.step()
        optimizer.zero_grad()
    backbone.model.save_pretrained(folder := tmp_path_factory.mktemp("taught"))
    backbone.processor.save_pretrained(folder)
    return backbone, folder


def test_the_right_frame_passes_and_each_wrong_one_is_caught(taught, monkeypatch):
    backbone, _ = taught
    assert check_frame(backbone) == "its boxes are from 0 to 1000 (IoU 1.00)"
    for wrong in (Frame(None), Frame(1), Frame(100), Frame(700)):
        monkeypatch.setattr(backbone, "frame", wrong)
        with pytest.raises(CheckFailed, match="its boxes are from 0 to 1000"):
            check_frame(backbone)


def test_weights_in_the_wrong_places_are_caught(taught, monkeypatch):
    backbone, _ = taught
    assert "names the colours" in check_sight(backbone)
    for layer in backbone.model.get_decoder().layers:
        keys, values = layer.self_attn.k_proj, layer.self_attn.v_proj
        monkeypatch.setattr(layer.self_attn, "k_proj", values)
        monkeypatch.setattr(layer.self_attn, "v_proj", keys)
    with pytest.raises(CheckFailed, match="wrongly mapped"):
        check_sight(backbone)


def test_the_command_names_the_check_that_fails(taught, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(checks, "OVERFIT_STEPS", 20)
    command = ["check", "profile=paper", f"out={tmp_path}", f"backbone={taught[1]}", "image_tokens=16"]
    for setting, cause in (("box_frame=100", "check of frame"), ("sft_max_length=50", "Nothing is ever cut")):
        assert main([*command, setting]) == 1
        assert cause in capsys.readouterr().err
    assert main([*command, "max_new_tokens=300"]) == 1
    assert "check of overfitting" in capsys.readouterr().err
