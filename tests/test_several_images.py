"""A prompt with several images, from the records to `ask`."""

import json
import math
from statistics import fmean

import pytest
import torch
from support import FAMILIES, PAIR, landscape, noise_examples, tiny_backbone

import georeason as gr
from georeason.cli import main
from georeason.data.chat import read_multi_entity, write_chats
from georeason.data.examples import check_images, fingerprint, with_validation, write_records
from georeason.data.images import open_image
from georeason.data.notes import Notes
from georeason.demo.changes import generate_changes
from georeason.engine import Branch, Sampling, grow
from georeason.engine.policy import Policy


def paired(folder, count=2, split="train"):
    examples = noise_examples(folder, count, split)
    for number, example in enumerate(examples):
        landscape((90, 70), 50 + number).save(folder / f"before-{example.image.name}")
    return [e.model_copy(update={"earlier_images": (folder / f"before-{e.image.name}",)}) for e in examples]


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted({*FAMILIES} - {"llava", "llava_onevision"}))
def test_the_engine_equals_the_models_own_pass(family, tmp_path):
    policy, [example] = Policy(backbone := tiny_backbone(family), 5, "Find: "), paired(tmp_path, 1)
    [node] = policy.ask([example])
    [rollout] = grow(backbone, [node], Sampling(5), [0])
    images, text = [list(map(open_image, example.all_images))], [policy.prompt(example.query, images=2)]
    inputs = backbone.processor(text=text, images=images, add_special_tokens=False, return_tensors="pt")
    prompt = [*node.tree.prefix, *node.tree.view.tokens.tolist(), *Branch(node.tree.root, node).tokens]
    assert inputs["input_ids"].tolist() == [prompt] and len(prompt) <= policy.prompt_length(example) + 8
    for name in inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids"}:
        more = rollout.tokens if name == "input_ids" else [int(name == "attention_mask")] * len(rollout.tokens)
        inputs[name] = torch.cat([inputs[name], torch.tensor([more])], dim=1)
    logits = backbone.model(**inputs).logits[0, len(prompt) - 1 : -1].index_fill(1, backbone.masked_tokens, -torch.inf)
    assert rollout.logprobs == pytest.approx(
        logits.log_softmax(-1)[range(len(logits)), rollout.tokens].tolist(), abs=1e-4
    )
    assert node.tree.view.size == open_image(example.image).size


def test_the_records_move_with_their_folder_and_count_every_image(tmp_path):
    (first := tmp_path / "first").mkdir()
    write_records(first / "examples.jsonl", examples := paired(first))
    assert json.loads((first / "examples.jsonl").read_text().splitlines()[0])["earlier_images"] == ["before-train0.png"]
    known = fingerprint(examples)
    moved = gr.read_examples(first.rename(tmp_path / "second") / "examples.jsonl")
    assert fingerprint(moved) == known
    landscape((90, 70), 99).save(moved[0].earlier_images[0])
    assert fingerprint(moved) != known
    moved[1].earlier_images[0].unlink()
    with pytest.raises(gr.InputError, match=r"before-train1\.png is missing"):
        check_images(moved, tmp_path)


def test_an_earlier_image_stays_in_one_split(tmp_path):
    examples = paired(tmp_path, 3)
    examples[1] = examples[1].model_copy(update={"earlier_images": examples[0].earlier_images})
    assert len({example.split for example in with_validation(examples)[:2]}) == 1
    with pytest.raises(gr.InputError, match="shows the same image"):
        check_images([examples[0], examples[1].model_copy(update={"split": "test"})], tmp_path)


@pytest.mark.parametrize("frame", [None, "pixels"])
def test_chats_keep_the_images_and_their_order(frame, tmp_path):
    examples = paired(tmp_path)
    [path] = write_chats(tmp_path / "chats", examples, "Find", frame)
    read = read_multi_entity(path, Notes())
    assert [(e.all_images, e.query, e.entities) for e in read] == [(e.all_images, e.query, PAIR) for e in examples]


def test_chats_without_splits_keep_the_dates_of_a_place_together(tmp_path):
    examples = paired(tmp_path, 12)
    examples = [
        e.model_copy(update={"earlier_images": examples[n // 3].earlier_images}) for n, e in enumerate(examples)
    ]
    [path] = write_chats(tmp_path / "chats", examples, "Find", "pixels")
    lines = (json.loads(line) | {"split": None} for line in path.read_text().splitlines())
    (unsplit := tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, lines)))
    read = read_multi_entity(unsplit, Notes())
    assert len({(e.earlier_images, e.split) for e in read}) == 4 and len({e.split for e in read}) == 3


def test_only_the_second_date_has_the_new_object(tmp_path):
    for example in generate_changes(tmp_path, {"train": 5}):
        before, after = (open_image(image).crop(example.entities[0]["box"]).getcolors() for image in example.all_images)
        assert max(after)[1] not in {colour for _, colour in before} or len(after) > len(before)


@pytest.mark.slow
def test_ask_answers_as_the_policy_does(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("georeason.grounding.window_predictor.reply_of", lambda *_: "an answer")  # keeps its confidence
    tiny_backbone("qwen2_5_vl").save(model := tmp_path / "model")
    [example], short = paired(tmp_path, 1, "test"), {"image_tokens": 16, "max_new_tokens": 6}
    asked = gr.load(model, **short)
    [greedy] = grow(asked.policy.backbone, asked.policy.ask([example]), Sampling(6))
    expected = pytest.approx(math.exp(fmean(greedy.logprobs)))
    before, after = example.all_images
    assert asked.ground([open_image(before), after], example.query).confidence == expected
    assert asked.ground([after, before], example.query).confidence != expected
    options = ["--model", str(model), "--json", "--image-tokens", "16", "--max-new-tokens", "6"]
    (sheet := tmp_path / "queries.csv").write_text(f"Earlier image,image,query\n{before.name},{after.name},the ship\n")
    for command in (["ask", str(before), str(after), "the ship", "--task", "grounding"], ["ground", str(sheet)]):
        capsys.readouterr()
        assert main([*command, *options]) == 0
        assert json.loads(capsys.readouterr().out)["confidence"] == expected
