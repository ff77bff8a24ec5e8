"""Every family on its published files, with tiny random weights."""

import os

import pytest
from published_models import BUILDERS, internvl2_5, train_on_probes, write_authors_internvl
from support import PAIR, needs_shared, noise_examples

from georeason.backbones import load_backbone
from georeason.cli import main
from georeason.data.examples import write_records
from georeason.data.images import open_image
from georeason.engine import Branch
from georeason.engine.policy import Policy
from georeason.pipeline import checks
from georeason.pipeline.checks import check_engine, check_tags
from georeason.rewards import ear_reward

pytestmark = [pytest.mark.slow, needs_shared]
USER, REPLY = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
QWEN = f"{USER}<|vision_start|><|image_pad|><|vision_end|>Why?{REPLY}"
HELPFUL = "You are a helpful assistant.<|im_end|>"
INTERNVL = (
    "<|im_start|>system\n你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的"  # noqa: RUF001
    f"多模态大语言模型。<|im_end|>\n{USER}<IMG_CONTEXT>\nWhy?{REPLY}"
)
MAKERS_PROMPTS = {
    "qwen2_vl": f"<|im_start|>system\n{HELPFUL}\n{QWEN}",
    "qwen2_5_vl": f"<|im_start|>system\n{HELPFUL}\n{QWEN}",
    "qwen3_vl": QWEN,
    "qwen3_5": QWEN + "<think>\n",
    "gemma3": "<bos><start_of_turn>user\n<start_of_image>Why?<end_of_turn>\n<start_of_turn>model\n",
    "glm4v": "[gMASK]<sop><|user|>\n<|begin_of_image|><|image|><|end_of_image|>Why?<|assistant|>\n",
    "internvl2_5": INTERNVL,
    "internvl3_5": INTERNVL,
    "llava": "<s> A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
    "detailed, and polite answers to the user's questions. USER: <image>\nWhy? ASSISTANT:",
    "llava_onevision": f"<|im_start|>system \n{HELPFUL}<|im_start|>user <image>\nWhy?<|im_end|><|im_start|>assistant\n",
}


@pytest.fixture(scope="module", params=BUILDERS, ids=lambda builder: builder.__name__)
def published(request, tmp_path_factory):
    request.param(folder := tmp_path_factory.mktemp("published"))
    return request.param.__name__, load_backbone(str(folder), 16)


def test_it_is_asked_as_its_makers_ask_it(published, tmp_path):
    name, backbone = published
    assert backbone.prompt("", "Why?") == MAKERS_PROMPTS[name]
    policy, [example] = Policy(backbone, 8), noise_examples(tmp_path, 1)
    [node] = policy.ask([example])
    [twice] = policy.ask([example.model_copy(update={"earlier_images": (example.image,)})])
    for count, end in [(1, node), (2, twice)][: 1 if name == "llava_onevision" else 2]:  # it would drop their tiles
        messages, options = policy.conversation(example.query, count), backbone.template_options
        text = backbone.processor.apply_chat_template(messages, add_generation_prompt=True, **options)
        images, first = [[open_image(example.image)] * count], {"add_special_tokens": name != "gemma3"}
        expected = backbone.processor(text=[text], images=images, **first)["input_ids"][0]
        assert [*end.tree.prefix, *end.tree.view.tokens.tolist(), *Branch(end.tree.root, end).tokens] == list(expected)


def test_a_taught_answer_ends_the_turn_and_earns_the_full_reward(published, tmp_path):
    policy, [example] = Policy(published[1], 8), noise_examples(tmp_path, 1)
    [answer] = policy.targets([example])
    assert [token for token in answer.tokens if token in policy.backbone.stop_tokens] == answer.tokens[-1:]
    truth = policy.in_frame(PAIR, answer.leaf.tree.view)
    assert ear_reward(policy.completion(answer), truth).total == pytest.approx(0.6 + (1.5 + 1.25) / 2 + 0.3)
    assert "perfect answers survive" in check_tags(policy, [example])


def test_the_engine_equals_generate(published, tmp_path):
    assert "8 of 8 greedy" in check_engine(Policy(published[1], 8), noise_examples(tmp_path, 1)[0], tokens=8)


def test_steps_decode_to_their_text(published):
    backbone, steps = published[1], ["<think>Count\n", "ship: [(1,2),(3,4)]\n", " So 1</think><answer>1</answer>"]
    tokens = [token for number, step in enumerate(steps) for token in backbone.encode_reply(step, continues=number > 0)]
    assert backbone.decode(backbone.ended(tokens)) == "".join(steps)


def test_the_traits_that_the_stand_ins_copy(published):
    name, backbone = published
    ids = backbone.tokenizer.convert_tokens_to_ids
    assert bool(backbone.tag_spellings) == (name == "qwen3_vl")
    assert ("</answer>" in backbone.tokenizer.convert_ids_to_tokens(backbone.stop_tokens)) == (name == "glm4v")
    if name == "internvl2_5":
        assert ids("<video>") == backbone.head.out_features == 151674
        assert {ids("<ref>"), ids("</ref>")} < set(Policy(backbone, 1).question(backbone.pointing_request.format("it")))
    if name == "glm4v":
        assert backbone.stop_tokens == [151329, 151336, 151338, 151348]
        assert backbone.model.config.text_config.rope_parameters["partial_rotary_factor"] == 0.5


@pytest.mark.skipif(not os.environ.get("GEOREASON_SLOW_TESTS"), reason="takes minutes; set GEOREASON_SLOW_TESTS=1")
@pytest.mark.parametrize("build", BUILDERS)
def test_make_check_refuses_random_weights_and_passes_taught_ones(build, tmp_path, monkeypatch, capsys):
    """On one short example: a step over 152,000 logits is slow on a CPU."""
    monkeypatch.setattr(checks, "PROBE_TOKENS", 40)
    pairs = zip(noise_examples(tmp_path), ("train", "val", "test"), strict=True)
    write_records(data := tmp_path / "examples.jsonl", [e.model_copy(update={"split": split}) for e, split in pairs])
    build(folder := tmp_path / "model")
    command = ["check", "profile=paper", f"out={tmp_path}", f"backbone={folder}", "image_tokens=16", f"data={data}"]
    command += ["max_new_tokens=130", "grpo_generations=2", "optimizer=muon", "sft_learning_rate=0.02", "lora_rank=16"]
    assert main(command) == 1
    assert "fails the check of weights" in capsys.readouterr().err
    train_on_probes(backbone := load_backbone(str(folder), 16))
    if build is internvl2_5:
        write_authors_internvl(backbone.model, folder)
    else:
        backbone.model.save_pretrained(tmp_path / "taught")
        (tmp_path / "taught" / "model.safetensors").replace(folder / "model.safetensors")
    status, printed = main(command), capsys.readouterr().out
    assert status == 0, printed
    assert f"frame: its boxes are {backbone.frame}" in printed
