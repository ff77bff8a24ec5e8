"""The projector, the tower, all weights, and a 4-bit base: their gradients, and their runs from start to export."""

from contextlib import nullcontext

import pytest
import simulated_gpu as gpu
import torch
from safetensors.torch import load_file
from support import FAMILIES, noise, noise_examples, plain_logprobs, randomise_adapter, relative_error, tiny_backbone
from transformers import TrainerCallback

import georeason as gr
from georeason.bench.peer import trl_dataset, trl_trainer
from georeason.data.images import open_image
from georeason.engine import Sampling, grow, score
from georeason.engine.policy import Policy
from georeason.kernels import proofs
from georeason.pipeline.sharing import export_model
from georeason.remotezero.verifiers import LocalVerifier
from georeason.settings import load_settings
from georeason.train.adapters import FrozenAdapter, new_adapter
from georeason.train.loop import Schedule
from georeason.train.rl import RLTrainer
from georeason.train.sft import SupervisedTrainer

pytestmark = pytest.mark.slow

RL = {"temperature": 0.9, "beta": 0.5}
QUICK = {"sft_epochs": 1, "sft_validations": 0, "sft_learning_rate": 1e-2, "image_tokens": 16, "max_new_tokens": 112}


def varied(completion_ids, **_):
    return [sum(tokens) % 5 for tokens in completion_ids]


def start(trains, family="qwen2_5_vl", on_gpu=False):
    policy = Policy(backbone := tiny_backbone(family), 6, "Find: ")
    if on_gpu:
        gpu.move(backbone.model)
    randomise_adapter(adapter := new_adapter(backbone, 4, 8, trains=trains))
    return policy, adapter


def reached(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


@pytest.mark.parametrize(("family", "trains"), [*((family, "tower") for family in FAMILIES), ("qwen3_vl", "all")])
def test_score_has_the_gradients_of_plain_passes(family, trains, tmp_path):
    (policy, adapter), examples = start(trains, family), noise_examples(tmp_path, 2)
    answers = [node.extend([5, token, 7]) for node in policy.ask(examples) for token in (8, 9)]
    for number, answer in enumerate(answers):
        plain_logprobs(policy.backbone, open_image(examples[number // 2].image), answer).sum().backward()
    expected, tower = reached(adapter), [w for w in policy.backbone.tower_weights() if w.grad is not None]
    expected_in_tower = torch.cat([weight.grad.flatten() for weight in tower])
    adapter.zero_grad()
    torch.cat(score(policy.backbone, answers)).sum().backward()
    assert relative_error(reached(adapter), expected) < 1e-4
    assert relative_error(torch.cat([weight.grad.flatten() for weight in tower]), expected_in_tower) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_projector_is_the_towers_last_part(family):
    if family == "gemma3":
        with pytest.raises(gr.InputError, match="trains=tower"):
            start("projector", family)
        return
    backbone = start("projector", family)[0].backbone
    adapted = [module for module in backbone.model.model.modules() if hasattr(module, "lora_A")]
    in_tower = [module for module in adapted if module not in set(backbone.model.get_decoder().modules())]
    assert 0 < len(in_tower) <= 4 and backbone.head.in_features in {module.out_features for module in in_tower}


@pytest.mark.parametrize(("trains", "images"), [("tower", 1), ("language", 2), ("all", 1)])
def test_a_grpo_step_has_the_gradients_of_trl(trains, images, tmp_path):
    *examples, other = noise_examples(tmp_path)
    examples = [example.model_copy(update={"earlier_images": (other.image,) * (images - 1)}) for example in examples]
    sampled, found = {}, []

    def explore(backbone, starts, sampling, seeds):
        backbone.masked_tokens = backbone.masked_tokens[:0]  # TRL has no such mask
        groups = [
            [gr.Rollout(s, s.extend([5, 6 + n, 7][: n + 1]).leaf, [0.0], [0.0], True) for n in range(3)] for s in starts
        ]
        sampled.update({seed[2]: [path.tokens for path in group] for seed, group in zip(seeds, groups, strict=True)})
        return groups

    class Grab(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.append({name: w.grad.clone() for name, w in model.named_parameters() if w.grad is not None})

    beta, schedule = {"beta": 0.0} if trains == "all" else {}, Schedule(1, 2, 1e-2)  # TRL would load its reference anew
    for ours in (True, False):
        policy, adapter = start(trains)
        if ours:
            method = gr.Method(explore=explore, rewards=[varied])
            trainer = RLTrainer(policy, adapter, examples, schedule, tmp_path / "ours", method, **RL | beta)
        else:
            model, data = policy.backbone.model if trains == "all" else adapter, trl_dataset(policy, examples, [[]] * 2)
            options = {"rewards": [varied], "generations": 3, "micro_batch": 3}
            trainer = trl_trainer(policy, model, data, schedule, tmp_path, **options | RL | beta)
            trainer._generate_single_turn = lambda *_: ([row for e in examples for row in sampled[e.id]], None, None)
        randomise_adapter(adapter, seed=1)  # away from the reference
        trainer.args.max_grad_norm = 0
        trainer.add_callback(Grab())
        trainer.train()
    assert found[0].keys() == found[1].keys()
    assert relative_error(*(torch.cat([side[name].flatten() for name in found[0]]) for side in found)) < 1e-4
    in_tower = [name for name in found[0] if "visual" in name]
    assert bool(in_tower) == (trains != "language")
    assert all(relative_error(found[0][name], found[1][name]) < 1e-3 for name in in_tower if "lora" in name)


def test_a_tower_that_trains_runs_once_a_pass_for_a_group_and_is_never_stale(tmp_path):
    backbone, calls = tiny_backbone("qwen2_5_vl"), []
    policy, examples = Policy(backbone, 4, cache_folder=tmp_path / "cache"), noise_examples(tmp_path, 1)
    policy.ask(examples)  # fills the cache with the frozen tower's features
    adapter = new_adapter(backbone, 4, 8, trains="tower")
    reference = FrozenAdapter.copy_of(adapter)
    backbone.model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    group = grow(backbone, policy.ask(examples) * 8, Sampling(4), range(8))
    randomise_adapter(adapter)
    with reference():
        before = score(backbone, group)
    after = score(backbone, group)
    assert len(calls) == 3
    assert before[0].tolist() == pytest.approx(group[0].logprobs, abs=1e-4)
    torch.testing.assert_close(after[0], plain_logprobs(backbone, open_image(examples[0].image), group[0]))


@pytest.mark.parametrize("trains", ["tower", "all"])
def test_a_frozen_verifier_does_not_follow_the_policys_tower(trains):
    policy, adapter = start(trains)
    verifier, crops = LocalVerifier(policy.backbone, "{query}?", FrozenAdapter.copy_of(adapter)), [noise((60, 40))]
    before = verifier(crops, ["a ship"])
    for weight in policy.backbone.tower_weights():
        weight.data += 0.1 * weight.requires_grad
    assert verifier(crops, ["a ship"]) == before != LocalVerifier(policy.backbone, "{query}?")(crops, ["a ship"])


@pytest.mark.parametrize("trains", ["tower", "all"])
def test_on_the_device_it_learns_as_on_the_cpu(trains, tmp_path):
    """An update of 1e-5 is far below bf16's step at these weights, so only fp32 copies keep it."""
    moves, examples = [], noise_examples(tmp_path, 2)
    for on_gpu in (False, True):
        with gpu.simulated() if on_gpu else nullcontext():
            policy, adapter = start(trains, on_gpu=on_gpu)
            trained = [weight for weight in adapter.parameters() if weight.requires_grad]
            before = torch.cat([weight.detach().flatten() for weight in trained])
            schedule = Schedule(1, 2, 1e-5, weight_decay=0)
            SupervisedTrainer(policy, adapter, examples, schedule, tmp_path / str(on_gpu)).fit()
            moves.append((torch.cat([weight.detach().flatten() for weight in trained]) - before).cpu())
            assert not proofs.turned_off
    assert torch.cosine_similarity(*moves, dim=0) > 0.9


def test_all_weights_in_bf16_follow_their_copies_and_resume(tmp_path):
    class Stop(TrainerCallback):
        def on_save(self, *_, **__):
            raise KeyboardInterrupt

    def trainer(name):
        policy = Policy(backbone := tiny_backbone("qwen2_5_vl"), 4, "Find: ")
        backbone.model.bfloat16()
        adapter, method = new_adapter(backbone, 4, 8, trains="all"), gr.Method(explore=gr.Groups(3), rewards=[varied])
        schedule, steps = Schedule(2, 1, 1e-2, validations=2), iter(range(9))
        validate = {"validate": lambda: {"mean": next(steps) + 10 * (name == "again")}}
        return RLTrainer(policy, adapter, examples, schedule, tmp_path / name[-1], method, **RL, **validate)

    examples = noise_examples(tmp_path, 1)
    whole, stopped, resumed = trainer("whole"), trainer("broken"), trainer("again")
    log = [entry for entry in whole.fit() if "kl" in entry]
    assert log[0]["kl"] == 0 < log[1]["kl"]
    stopped.add_callback(Stop())
    with pytest.raises(KeyboardInterrupt):
        stopped.fit()
    resumed.fit()
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    rounded = {name: weight.bfloat16() for name, weight in whole.model.state_dict().items()}
    torch.testing.assert_close(resumed.policy.backbone.model.state_dict(), rounded, atol=0, rtol=0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("what")
    backbone = tiny_backbone("qwen2_5_vl", hidden_size=64, intermediate_size=64)
    backbone.model.generation_config.eos_token_id = [*backbone.stop_tokens, *range(0, 256, 4)]  # answers end soon
    backbone.save(folder / "base")
    *train, test = noise_examples(folder)
    return folder / "base", [*train, test.model_copy(update={"split": "test"})]


def logprobs(model, example):
    policy = gr.load(model, **({"image_tokens": 16} if model.name == "base" else {})).policy
    with torch.no_grad():
        return score(policy.backbone, policy.targets([example]))[0]


@pytest.mark.parametrize(
    "kind", [{"trains": "projector"}, {"trains": "tower"}, {"trains": "all"}, {"load_in_4bit": True}], ids=str
)
def test_each_kind_trains_goes_on_exports_and_loads(kind, files, tmp_path):
    base, examples = files
    sft = gr.train_sft(base, examples, tmp_path / "sft", **QUICK | kind)
    method, short = gr.Method(explore=gr.Groups(3), rewards=[varied]), {"grpo_steps": 1, "grpo_validations": 0}
    run = gr.train_rl(sft, examples, method, tmp_path / "rl", grpo_warmup=0, grpo_learning_rate=1e-3, **short)
    assert {name: run.inputs[name] for name in kind} == kind
    assert gr.evaluate(run, examples).predictions == run.predictions()
    first, taught, last = (logprobs(model, examples[0]) for model in (base, sft.folder, run.folder))
    assert first.sum() + 1 < taught.sum() and 0 < (last - taught).abs().mean() < (taught - first).abs().mean()
    exported = export_model(run, tmp_path / "export")
    torch.testing.assert_close(logprobs(exported, examples[0]), last, atol=2e-3, rtol=0)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, exported))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys()
    expected = {"merger": "trains" in kind, "blocks": kind.get("trains") in ("tower", "all")}
    expected |= {"lm_head": kind.get("trains") == "all"}
    assert {part: any(part in name for name in changed) for part in expected} == expected


def test_a_run_goes_on_with_more_weights_but_never_drops_any(files, tmp_path):
    base, examples = files
    tower = gr.train_sft(base, examples, tmp_path / "tower", trains="tower", **QUICK)
    with pytest.raises(gr.InputError, match="has trains=tower"):
        gr.train_sft(tower, examples, tmp_path / "less", trains="language", sft_validations=0)
    still = {"sft_validations": 0, "sft_epochs": 1, "sft_learning_rate": 1e-12}
    whole = gr.train_sft(tower, examples, tmp_path / "all", trains="all", **still)
    again = gr.train_sft(whole, examples, tmp_path / "again", trains="language", **still)
    for run in (whole, again):
        torch.testing.assert_close(
            logprobs(run.folder, examples[0]), logprobs(tower.folder, examples[0]), atol=1e-4, rtol=0
        )
    with pytest.raises(gr.InputError, match="4-bit weights cannot"):
        gr.train_sft(base, examples, tmp_path / "no", trains="all", load_in_4bit=True, **QUICK)


def test_all_weights_get_lower_default_rates():
    settings = load_settings("paper", trains="all", grpo_learning_rate=3e-6)
    assert (settings.sft_learning_rate, settings.grpo_learning_rate) == (pytest.approx(1e-5), 3e-6)
