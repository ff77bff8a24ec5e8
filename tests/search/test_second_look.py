import random

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from support import noise_problems, tiny_backbone

from georeason.data.boxes import iou
from georeason.data.labels import Label
from georeason.engine import Branch, Rollout
from georeason.engine.policy import Policy
from georeason.geosolver.look.claims import Claim, claims_of, moved, nearest_truth
from georeason.geosolver.look.crops import Crops, crop, pretrained, tower
from georeason.geosolver.look.head import LookHead, corrected, fit_head, target, word_ids
from georeason.geosolver.look.verifier import LookScorer, SecondLook
from georeason.geosolver.method import TaskReward
from georeason.geosolver.search.beam import beam
from georeason.geosolver.search.evidence import Judged, by_evidence
from georeason.geosolver.search.sampling import best_of_n
from georeason.geosolver.search.state import SearchState
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.problems import Reply
from georeason.support.errors import InputError

A, B, C = (0, 0, 20, 10), (40, 0, 60, 10), (0, 40, 20, 50)
NEAR_A, OFF_A = (1, 0, 21, 10), (8, 0, 28, 10)


def written(policy, problem, text, start=None):
    [start] = [start] if start else policy.ask([problem])
    return start.extend(policy.trace_tokens(text, start.tree.view))


def by_brightness():
    """A stand-in whose quality is the share of white in the middle of a crop, at 5 tokens each."""

    def crops(boxes):
        shares = [np.asarray(Image.open(image).crop(box)).mean() / 255 for image, box in boxes]
        return torch.tensor(shares), 5

    head = LookHead(1, 1)
    head.expected = lambda features, _: [[share, 0, 0, 0, 0] for share in features.tolist()]
    return SecondLook(crops, head)


def white_ship(folder):
    """Its one object is the white square at (5, 5, 30, 30)."""
    [problem] = noise_problems(folder, 1)
    image = Image.new("RGB", (130, 70))
    image.paste("white", (5, 5, 30, 30))
    image.save(problem.image)
    return problem


def test_a_crop_has_its_box_in_the_middle_wherever_that_lies():
    image = Image.new("RGB", (900, 600), "blue")
    for box in [(0, 0, 20, 10), (300, 100, 800, 500)]:
        image.paste("white", box)
        white = np.asarray(crop(image, box, 68))[..., 0] > 127
        assert [tuple(np.flatnonzero(white.any(axis))[[0, -1]]) for axis in (0, 1)] == [(14, 53)] * 2  # 68 / 1.7 = 40
    assert crop(image, (0, 0, 1e6, 1e6), 32).size == (32, 32)


def test_every_familys_tower_gives_features_of_one_shape(backbone, tmp_path):
    [problem], crops = noise_problems(tmp_path, 1), Crops(tower(Policy(backbone, 4)), 64)
    together, tokens = crops([(problem.image, A), (problem.image, (5, 5, 9, 60))])
    assert len(together) == 2 and together.shape[1] <= min(36, tokens)
    torch.testing.assert_close(crops([(problem.image, A)])[0][0], together[0], atol=0.02, rtol=0)
    assert not together[0].allclose(together[1], atol=0.02)


@pytest.mark.parametrize("kind", ["Dinov2", "SiglipVision", "CLIPVision"])
def test_a_pretrained_encoder_gives_its_first_layers_patches(kind, tmp_path):
    shape = {"hidden_size": 16, "num_attention_heads": 2, "image_size": 64, "patch_size": 8, "num_hidden_layers": 3}
    model = getattr(hf, f"{kind}Model")(getattr(hf, f"{kind}Config")(**shape))
    model.save_pretrained(tmp_path)
    hf.SiglipImageProcessor().save_pretrained(tmp_path)
    picture = [Image.new("RGB", (32, 32), "red")]
    whole, first = (pretrained(str(tmp_path), layers)(picture) for layers in (None, 1))
    pixels = torch.tensor([1.0, -1, -1])[None, :, None, None].expand(1, 3, 32, 32)
    expected = model.eval()(pixel_values=pixels, interpolate_pos_encoding=True).last_hidden_state[:, -16:]
    torch.testing.assert_close(whole, expected)
    assert first.shape == whole.shape and not first.allclose(whole)


def test_what_is_no_encoder_is_named(tmp_path):
    with pytest.raises(InputError, match=r"look_encoder=.*dinov2"):
        pretrained(str(tmp_path))


@pytest.mark.parametrize("instruction", ["Think", "{query}"])
def test_claims_are_read_from_lines_and_from_prose(instruction, tmp_path):
    solver, [problem] = Solver(tiny_backbone("qwen3_vl"), 200, instruction), noise_problems(tmp_path, 1)
    gap = " " if solver.in_prose else "\n"
    think = gap.join(["I look.", "A ship lies at [13,7,39,35].", "A pier lies at [65,14,130,70] by [5,5].", "So"])
    trace = written(solver, problem, f"<think>{think}</think><answer>subject: [13,7,39,35]</answer>")
    ship, pier = claims_of(solver, trace)
    assert (ship.step, pier.step) == (1, 2)
    assert "ship" in ship.words and "ship" not in pier.words
    assert [*ship.box, *pier.box] == pytest.approx([13, 7, 39, 35, 65, 14, 130, 70])


def test_a_claim_is_held_against_objects_of_its_class(tmp_path):
    [plain], classes = noise_problems(tmp_path, 1), ["pier", "ship"]
    labelled = plain.model_copy(update={"labels": [Label("ship", A), Label("pier", OFF_A)]})
    assert nearest_truth(labelled, Claim(NEAR_A, "pier left", 1), classes) == OFF_A
    assert nearest_truth(labelled, Claim(OFF_A, "subject", 1), classes) == A  # the query names the ship
    assert nearest_truth(labelled.model_copy(update={"category": "ship"}), Claim(OFF_A, "pier", 1), classes) == A
    assert nearest_truth(labelled, Claim(B, "ship", 1), classes) is None
    assert nearest_truth(plain, Claim(A, "it", 1), []) == (5, 5, 30, 30)  # without labels, the true trace's
    assert target(OFF_A, A) == pytest.approx([12 / 28, -0.4, 0, -0.4, 0])


@pytest.mark.slow
def test_the_head_learns_how_well_a_box_fits_and_of_which_class(tmp_path):
    image, objects = Image.new("RGB", (100, 60)), {"ship": (10, 20, 30, 40), "pier": (65, 20, 85, 40)}
    for colour, box in zip(("red", "blue"), objects.values(), strict=True):
        image.paste(colour, box)
    image.save(path := tmp_path / "a.png")
    rng = random.Random(0)
    claims = [moved(Claim(rng.choice([*objects.values()]), rng.choice([*objects]), 0), rng) for _ in range(700)]
    pixels = Crops(lambda crops: torch.tensor(np.stack(crops)).flatten(1, 2), 6)
    features, _ = pixels([(path, claim.box) for claim in claims])
    words = [word_ids(claim.words, "Find it") for claim in claims]
    targets = torch.tensor([target(claim.box, objects[claim.words]) for claim in claims])
    head = fit_head(features[100:], torch.tensor(words[100:]), targets[100:], 150)
    said, truths = np.array(head.expected(features[:100], words[:100])), [objects[c.words] for c in claims[:100]]
    before = np.array([iou(claim.box, truth) for claim, truth in zip(claims[:100], truths, strict=True)])
    assert (said[:, 0] - before).std() < 0.5 * targets[:, 0].std()
    after = np.array(
        [iou(corrected(c.box, values[1:]), truth) for c, values, truth in zip(claims[:100], said, truths, strict=True)]
    )
    assert (after - before)[before > 0.2].mean() > 0.03


def test_a_crop_is_paid_for_once_and_a_step_has_its_boxs_confidence(tmp_path):
    solver, problem = Solver(tiny_backbone("qwen3_vl"), 200, "Think"), white_ship(tmp_path)
    answer, [start] = "So</think><answer>subject: [5,5,30,30]</answer>", solver.ask([problem])
    sound, lucky = (
        written(solver, problem, f"<think>Find\n{lines}ship: [5,5,30,30]\n{answer}", start)
        for lines in ("", "pier: [70,40,90,60]\n")
    )
    scorer = LookScorer(by_brightness(), solver)
    assert scorer.steps([problem] * 3, [sound, lucky, sound]) == [[1, 1, 1], [1, 0, 1, 1], [1, 1, 1]]
    assert list(map(scorer.new_tokens, [sound, lucky, sound])) == [5, 5, 0]
    rewards = TaskReward(solver, by_brightness())([problem] * 2, [sound, lucky])
    assert rewards == pytest.approx([1, 0.5], abs=0.01)


def chosen(task, answers, quality):
    def judged(boxes):
        reply = Reply(text=str(len(boxes))) if task == "counting" else Reply(tuple(boxes))
        return Judged(reply, 0, {box: quality[box] for box in boxes})

    return answers[best_of_n(by_evidence(task, list(map(judged, answers))))]


@pytest.mark.parametrize("task", ["detection", "counting"])
def test_omissions_repeats_and_inventions_all_cost(task):
    quality, wrong = {A: 0.8, NEAR_A: 0.75, B: 0.7, C: 0.1}, [[A], [A], [A], [], [A, B, C], [A, NEAR_A, B]]
    assert chosen(task, [*wrong, [A, B]], quality) == [A, B]
    assert chosen(task, [[C], [C], []], quality) == []


def test_in_grounding_votes_choose_the_object_and_quality_its_box():
    quality = {A: 0.8, OFF_A: 0.4, B: 0.95}
    assert chosen("grounding", [[OFF_A], [OFF_A], [OFF_A], [B], [A]], quality) == [A]


@pytest.mark.parametrize("task", ["counting", "vqa"])
def test_traces_without_boxes_vote_and_one_without_an_answer_comes_last(task):
    traces = [Judged(text and Reply(text=text), 0, {}) for text in (None, None, None, "0", "7", "7")]
    assert best_of_n(by_evidence(task, traces)) == 4


def scripted(solver, rarity):
    """In place of `regrow`: a step names the ship in one try of `rarity`, or else bare ground. The answer follows."""

    def regrow(backbone, stems, _, seeds, __):
        def continued(stem, seed):
            depth, number = bool(stem.nodes), seed[-1][-1] if seed else 0
            box = "[5,5,30,30]" if (number + 1) % rarity == 0 else f"[70,40,{80 + number},60]"
            text = solver.from_pixels(f"<think>ship: {box}\n", (130, 70), stem.leaf.tree.view.resized)
            if depth:
                text = f"</think><answer>subject: {backbone.decode(stem.tokens).partition(': ')[2]}</answer>"
            leaf = stem.leaf.extend(backbone.encode_reply(text)).leaf
            values = [0.0] * len(Branch(stem.start, leaf).nodes)
            return Rollout(stem.start, leaf, values, values, depth, len(stem.nodes))

        return list(map(continued, stems, seeds))

    return regrow


def test_a_second_look_steers_a_beam(tmp_path, monkeypatch):
    solver, problem = Solver(tiny_backbone("qwen3_vl"), 200, "Think"), white_ship(tmp_path)
    monkeypatch.setattr("georeason.geosolver.search.state.regrow", scripted(solver, 7))
    [[best]] = beam(SearchState(solver, by_brightness(), [problem]), 16)
    assert best.judged.reply.boxes[0] == pytest.approx((5, 5, 30, 30), abs=0.2)
    assert best.verified // 5 == 15
