"""With stand-ins: a policy that writes given traces, and a second look that knows where the two ships are."""

import pytest
import torch
from support import noise_problems, tiny_backbone

from georeason.backbones import wrap
from georeason.backbones.tiny import random_model
from georeason.data.boxes import iou, whole
from georeason.engine import Rollout
from georeason.geosolver.look.head import LookHead, target
from georeason.geosolver.look.verifier import SecondLook
from georeason.geosolver.search.mending import adaptive_look, conclusion_starts, mended_by_budget
from georeason.geosolver.search.state import SearchState
from georeason.geosolver.solver import Solver
from georeason.geosolver.tasks.problems import Reply
from georeason.geosolver.tasks.traces import read_reply
from georeason.grounding.results import Question
from georeason.grounding.search import Search
from georeason.grounding.window_predictor import WindowInput, WindowPredictor

SIZE, LEFT, RIGHT, WATER = (130, 70), (10, 10, 50, 30), (70, 30, 110, 60), (5, 50, 25, 65)
OFF_LEFT, CROP_TOKENS, PLAN = (26, 10, 66, 30), 5, "<think>Look\n"


def look(stride):
    """It gives each box's true IoU, and this share of the way to its ship."""

    def crops(boxes):
        truths = [max((LEFT, RIGHT), key=lambda ship: iou(ship, box)) for _, box in boxes]
        known = [target(box, truth if iou(box, truth) else None) for (_, box), truth in zip(boxes, truths, strict=True)]
        return torch.tensor(known) * torch.tensor([1, *[stride] * 4]), CROP_TOKENS

    head = LookHead(1, 1)
    head.expected = lambda features, _: features.tolist()
    return SecondLook(crops, head)


@pytest.fixture
def searching(tmp_path, monkeypatch):
    """From a task and the boxes of each sample, to a search's state and the number and length of each that it draws."""
    solver, [problem] = Solver(tiny_backbone("qwen3_vl"), 200, "Think"), noise_problems(tmp_path, 1)

    def start(task, boxes_of, stride=0.5, category="", answers=True):
        def written(start, number, brief=False):
            boxes, role = list(map(list, boxes_of(number))), "subject" if task == "grounding" else "object"
            listed = ", ".join(f"{role}: {box}" for box in boxes[: None if answers else 1]) or "none"
            answer = len(boxes) if task == "counting" else listed
            steps = PLAN + "".join(f"ship: {box}\n" for box in boxes)
            tokens = solver.trace_tokens(f"{steps}</think><answer>{answer}</answer>", start.tree.view)
            trace = start.extend(tokens[: solver.step_ends(tokens)[-2] + 2] if brief else tokens)
            drawn.append((number, len(trace.nodes)))
            return Rollout(start, trace.leaf, [0.0] * len(trace.nodes), [0.0] * len(trace.nodes), not brief)

        def regrow(_, stems, sampling, seeds, __):
            brief, numbers = bool(sampling.pause_after), [seed[-1] + 1 if seed else 0 for seed in seeds]
            state.rounds.append((solver.backbone.decode(stems[0].tokens), sampling.temperature, brief))
            return [written(stem.start, number, brief) for stem, number in zip(stems, numbers, strict=True)]

        def grow(_, starts, __, seeds):
            return [written(start, seed or 0) for start, seed in zip(starts, seeds, strict=True)]

        drawn = []
        monkeypatch.setattr("georeason.geosolver.search.state.regrow", regrow)
        monkeypatch.setattr("georeason.grounding.window_predictor.grow", grow)
        state = SearchState(solver, look(stride), [problem.model_copy(update={"task": task, "category": category})])
        state.rounds = []
        monkeypatch.setattr("georeason.geosolver.search.mending.conclusion_starts", lambda _: frozenset([0]))
        return state, drawn

    return start


@pytest.mark.parametrize(("stride", "left", "crops"), [(0.5, 14, 3), (1, 10, 2), (0, 26, 1), (-0.5, 26, 2)])
def test_a_box_moves_twice_at_most_and_only_while_it_gets_better(searching, stride, left, crops):
    state, _ = searching("grounding", lambda _: [OFF_LEFT], stride)
    [[answer]] = mended_by_budget(state, 1)
    assert answer.prediction.entities[0]["box"] == pytest.approx((left, 10, left + 40, 30), abs=0.2)
    assert answer.verified == crops * CROP_TOKENS


def test_a_list_has_each_object_that_any_trace_found_once_and_nothing_else(searching):
    state, _ = searching("detection", [[WATER], [OFF_LEFT, OFF_LEFT], [RIGHT, WATER], []].__getitem__, stride=1)
    [answers] = mended_by_budget(state, 4)
    none, one, both = (read_reply("detection", answer.prediction) for answer in answers)
    assert none == Reply(())
    assert list(one.boxes) == [pytest.approx(LEFT, abs=0.2)]
    assert sorted(both.boxes) == [pytest.approx(ship, abs=0.2) for ship in (LEFT, RIGHT)]
    assert [answer.verified // CROP_TOKENS for answer in answers] == [1, 3, 4]


@pytest.mark.parametrize(("second_from", "budget", "sampled", "count"), [(1, 32, 16, 2), (9, 32, 24, 2), (5, 3, 3, 1)])
def test_adaptive_search_samples_while_it_finds_more_and_counts_what_no_trace_has(
    searching, second_from, budget, sampled, count
):
    state, drawn = searching("counting", lambda number: [RIGHT if number >= second_from else LEFT])
    [[answer]] = adaptive_look(state, budget)
    numbers, lengths = map(list, zip(*drawn, strict=True))
    assert (numbers, read_reply("counting", answer.prediction).text) == (list(range(sampled)), str(count))
    assert (answer.generated, answer.verified) == (sum(lengths), count * CROP_TOKENS)


@pytest.mark.parametrize(("category", "ships"), [("ship", 2), ("", 1)])
def test_a_box_that_no_answer_has_is_listed_only_if_a_whole_class_is_asked_for(searching, category, ships):
    state, _ = searching("detection", lambda _: [LEFT, RIGHT], category=category, answers=False)
    [[answer]] = mended_by_budget(state, 1)
    assert len(answer.prediction.entities) == ships


@pytest.mark.parametrize("category", ["ship", ""])
def test_later_rounds_are_hotter_share_the_plan_and_conclude_only_if_answers_matter(searching, category):
    state, _ = searching("detection", lambda number: [RIGHT if number > 3 else WATER], category=category)
    [[answer]] = adaptive_look(state, 8)
    assert state.rounds == [("", 0.8, False), (PLAN, 1.2, bool(category))]
    assert answer.rollout.finished
    assert list(read_reply("detection", answer.prediction).boxes) == [pytest.approx(RIGHT, abs=0.2)]


@pytest.mark.parametrize(
    ("pieces", "instruction", "words"), [(["So "], "Think", ["So "]), ([], "Think", []), (["So "], "{query}", [])]
)
def test_a_trace_pauses_only_at_a_whole_token_for_the_first_word_of_a_conclusion(pieces, instruction, words):
    solver = Solver(wrap(*random_model("qwen3_vl", pieces), 16), 200, instruction)
    assert [solver.backbone.decode([token]) for token in conclusion_starts(solver)] == words


def test_adaptive_search_crops_no_box_beside_a_checked_one_and_grounds_in_one_round(searching):
    state, drawn = searching("grounding", lambda number: [(26 + number, 10, 66 + number, 30)], stride=1)
    [[answer]] = adaptive_look(state, 32)
    assert answer.prediction.entities[0]["box"] == pytest.approx(LEFT, abs=0.2)
    assert (len(drawn), answer.verified) == (4, 2 * CROP_TOKENS)  # the first box, and where it moved to


def grounded(state, rule, budget):
    """In a window at (100, 100)."""
    [problem], window = state.problems, tuple(edge + 100 for edge in whole(SIZE))
    predict = WindowPredictor(state.generator, Search(budget, {problem.task: (rule, budget)}), state.scorer.look)
    question = Question(id="a", image=problem.image, query="the ship", task=problem.task)
    return predict([WindowInput(problem.image, window, question)])[0]


@pytest.mark.parametrize("budget", [1, 2])
@pytest.mark.parametrize(("rule", "box"), [("second_look", OFF_LEFT), ("second_look_mended", LEFT)])
def test_ground_places_the_mended_box_in_its_window(searching, rule, box, budget):
    state, _ = searching("grounding", lambda _: [OFF_LEFT], stride=1)
    assert grounded(state, rule, budget).extent == pytest.approx([edge + 100 for edge in box], abs=0.2)


def test_a_mended_counts_confidence_is_the_share_of_samples_that_give_it(searching):
    state, _ = searching("counting", [[LEFT], [RIGHT], [LEFT], [LEFT]].__getitem__)
    said = grounded(state, "second_look_mended", 4)
    assert (said.completion.endswith("<answer>2</answer>"), said.confidence) == (True, 0)
