import random

import pytest
from support import PAIR

from georeason.answers import TAGS, find_boxes, find_written_boxes, parse_answer, reasoning_of, write_answer
from georeason.boxes import is_valid
from georeason.tasks.outcomes import plain

BOX = "subject: [(5,5),(30,30)]"


@pytest.mark.parametrize(
    "text", [BOX, "subject: [5.0, 5.0, 30.0, 30.0]", "Subject : [ (5, 5), (30, 30) ]", "\nsubject:[(05,05),(30.,30)]\n"]
)
def test_both_box_forms_parse(text):
    assert parse_answer(f"<think></think><answer>{text}</answer>").entities == PAIR[:1]


@pytest.mark.parametrize(
    "text",
    [
        f"<think>{BOX}</think><answer></answer>",
        f"<think><answer>{BOX}</answer></think>",
        f"<think></think><answer>{BOX}",
        BOX,
        "<answer>subject: [(5,5),(5,30)]</answer>",
        "<answer>subject: [(30,30),(5,5)]</answer>",
        "<answer>subject: [(5,5),(inf,nan)]</answer>",
        f"<answer>subject: [(5,5),({'9' * 400},30)]</answer>",
    ],
)
def test_only_valid_boxes_in_the_answer_block_count(text):
    assert not parse_answer(text).parsed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>a</think><answer>b</answer>", True),
        (" <think>a\n</think>\n<answer>b</answer>\n", True),
        ("<answer>b</answer>", False),
        ("so <think>a</think><answer>b</answer>", False),
        ("<think>a</think> so <answer>b</answer>", False),
        ("<think>a</think><answer>b</answer> done", False),
        ("<think>a</think><answer>b</answer><answer>c</answer>", False),
    ],
)
def test_tag_structure(text, expected):
    assert parse_answer(text).well_tagged == expected


def test_written_answers_read_back():
    rng = random.Random(0)
    for _ in range(200):
        corners = [(rng.randrange(900), rng.randrange(900)) for _ in range(rng.randrange(4))]
        entities = [{"role": rng.choice(["subject", "object"]), "box": (x, y, x + 1, y + 9)} for x, y in corners]
        answer = parse_answer(write_answer(entities, "why", number_format=f"0{rng.randint(1, 3)}.0f"))
        assert (answer.entities, answer.no_target, answer.well_tagged) == (entities, not entities, True)


def test_any_text_parses_to_valid_boxes():
    rng, parts = random.Random(0), [*TAGS, BOX, "object: [", "(", ")", ",", "]", "-", ".", "7", "none", "\n", "٣"]
    answers = [parse_answer("".join(rng.choices(parts, k=rng.randrange(30)))) for _ in range(3000)]
    boxes = [entity["box"] for answer in answers for entity in answer.entities]
    assert boxes
    assert all(map(is_valid, boxes))


def test_long_repetitive_texts_parse():
    """Each has 300,000 characters, so a parser that backtracks quadratically would run for hours."""
    rng, parts = (
        random.Random(0),
        [*TAGS, "subject", "object: [", ":", "[", "(", ")", ",", ".", "7", " ", "\n", "-", "(1,2)"],
    )
    for _ in range(40):
        start, *units = ("".join(rng.choices(parts, k=rng.randint(1, 3))) for _ in range(3))
        text = f"<answer>subject: [{start}" + "".join(unit * (150_000 // len(unit)) for unit in units) + "</answer>"
        found = [e["box"] for e in parse_answer(text).entities] + find_boxes(text) + find_written_boxes(text)
        assert all(map(is_valid, found))
        assert len(plain(reasoning_of(text))) <= 2 * len(text)
