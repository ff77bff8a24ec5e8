import re
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import (
    FAMILIES,
    PAIR,
    gradients,
    noise_examples,
    plain_logprobs,
    randomise_adapter,
    relative_error,
    tiny_backbone,
)
from torch.nn.utils import parameters_to_vector
from transformers import TrainerCallback

from georeason.bench.peer import trl_dataset, trl_trainer
from georeason.data.images import open_image
from georeason.demo.model import newborn
from georeason.demo.pretrain import Pretrainer
from georeason.engine import score
from georeason.engine.policy import Policy
from georeason.rewards import ear_reward_functions
from georeason.support.errors import InputError
from georeason.train import callbacks
from georeason.train.adapters import new_adapter
from georeason.train.dropout import _Layer as DropoutLayer
from georeason.train.grpo import Groups, group_advantages
from georeason.train.loop import Schedule
from georeason.train.method import Method
from georeason.train.rl import RLTrainer
from georeason.train.sft import SupervisedTrainer

pytestmark = pytest.mark.slow


def varied(completion_ids, **_):
    return [sum(tokens) % 5 for tokens in completion_ids]


def start(family="qwen3_vl", token_budget=4096, dropout=0.0):
    """A policy whose adapter stands for an SFT result: it differs from the base model."""
    backbone = tiny_backbone(family)
    adapter = new_adapter(backbone, rank=4, alpha=8, dropout=dropout)
    randomise_adapter(adapter)
    return Policy(backbone, 8, "Find: ", token_budget), adapter


def rl(policy, adapter, examples, folder, steps=1, batch=2, temperature=0.9, beta=0.1, validate=None, **changes):
    method = Method(**{"explore": Groups(4), "rewards": [varied]} | changes)
    schedule = Schedule(steps, batch, 1e-2, validations=3)
    return RLTrainer(
        policy, adapter, examples, schedule, folder, method, temperature=temperature, beta=beta, validate=validate
    )


def first_gradients(trainer):
    found = []

    class Grab(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            found.append(gradients(trainer.model))

    trainer.args.max_grad_norm = 0  # clipping would hide a wrong scale
    trainer.add_callback(Grab())
    trainer.train()
    return found[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grpo_step_has_the_gradients_of_trl(family, tmp_path):
    examples, sampled = noise_examples(tmp_path), {}
    method = {"rewards": [*ear_reward_functions(), varied], "temperature": 0.9, "beta": 0.5}
    if family == "llava":  # TRL would crop the images that we pad
        for example in examples:
            open_image(example.image).resize((256, 256)).save(example.image)

    def explore(backbone, starts, sampling, seeds):
        backbone.masked_tokens = masked
        groups = Groups(4)(backbone, starts, sampling, seeds)
        backbone.masked_tokens = torch.tensor([], dtype=torch.long)  # TRL has no such mask
        for group, (_, _, name) in zip(groups, seeds, strict=True):
            # Answers with real boxes, so that EAR's rewards differ too. They share a prefix, and differ in length.
            answers = [policy.answer_tokens(entities, "a") for entities in (PAIR, PAIR[:1])]
            group[:2] = [replace(group[0], leaf=group[0].start.extend(answer).leaf) for answer in answers]
            sampled[name] = [rollout.tokens for rollout in group]
        return groups

    policy, adapter = start(family, token_budget=1)
    masked = policy.backbone.masked_tokens
    truths = [policy.in_frame(PAIR, node.tree.view) for node in policy.ask(examples)]
    trainer = rl(policy, adapter, examples, tmp_path / "ours", batch=3, explore=explore, **method)
    randomise_adapter(adapter, seed=1)  # away from the reference, so that the KL term has a gradient
    ours = first_gradients(trainer)

    policy, adapter = start(family)
    dataset = trl_dataset(policy, examples, truths)
    peer = trl_trainer(policy, adapter, dataset, Schedule(1, 3, 1e-2), tmp_path, generations=4, micro_batch=6, **method)
    randomise_adapter(adapter, seed=1)
    peer._generate_single_turn = lambda *_: ([tokens for e in examples for tokens in sampled[e.id]], None, None)
    assert relative_error(ours, first_gradients(peer)) < 1e-4
    for name in ("format", "entity", "relation"):
        theirs = peer.state.log_history[0][f"rewards/{name}/mean"]
        assert trainer.state.log_history[0][f"rewards/{name}"] == pytest.approx(theirs)


@pytest.mark.parametrize("token_budget", [1, 4096])
def test_sft_has_the_gradients_of_a_plain_loop_over_completions(token_budget, tmp_path):
    examples = noise_examples(tmp_path)
    examples.append(examples[0].model_copy(update={"id": "again", "query": "the shore", "think": "look twice"}))
    policy, adapter = start(token_budget=token_budget)
    pairs = zip(examples, policy.targets(examples), strict=True)
    torch.cat([-plain_logprobs(policy.backbone, open_image(e.image), answer) for e, answer in pairs]).mean().backward()
    expected = gradients(adapter)
    trainer = SupervisedTrainer(policy, adapter, examples, Schedule(1, 3, 1e-2), tmp_path)
    assert relative_error(first_gradients(trainer), expected) < 1e-4


def test_the_reference_is_the_sft_policy(tmp_path):
    log = rl(*start(dropout=0.5), noise_examples(tmp_path), tmp_path, steps=2).fit()
    assert log[0]["kl"] == 0
    assert log[1]["kl"] > 1e-4


def test_advantages():
    assert torch.stack(group_advantages([], torch.tensor([1.0, 2, 3]))).tolist() == pytest.approx(
        [-1 / 1.0001, 0, 1 / 1.0001]
    )
    assert not torch.stack(group_advantages([], torch.full((7,), 2.275))).any()


@pytest.mark.parametrize("beta", [0, 0.1])
def test_a_run_with_no_signal_says_why(beta, tmp_path, capsys):
    trainer = rl(*start(), noise_examples(tmp_path), tmp_path, steps=2, rewards=ear_reward_functions(), beta=beta)
    log = trainer.fit()
    assert re.search("no signal.*max_new_tokens", capsys.readouterr().out)
    assert (log[0]["equal_groups"], log[0]["grad_norm"], log[0]["loss"]) == (1, 0, 0)


def test_a_users_reward_gets_trls_arguments_and_is_learnt(tmp_path):
    def mine(prompts, completions, completion_ids, weight, think, trainer_state, log_metric, **_):
        assert len(prompts) == len(completions) == len(weight)
        assert completions[0][0]["role"] == "assistant"
        assert set(think) == {None}
        log_metric("seen", trainer_state.global_step)
        return [w * sum(token < 100 for token in tokens) for w, tokens in zip(weight, completion_ids, strict=True)]

    examples = [example.model_copy(update={"weight": 2}) for example in noise_examples(tmp_path)]
    log = rl(*start(), examples, tmp_path, steps=20, rewards=[mine], explore=Groups(16), beta=0).fit()
    assert log[-1]["seen"] == 19
    assert log[-1]["rewards/mine"] > log[0]["rewards/mine"] + 2


def test_the_best_validated_weights_are_kept(tmp_path):
    (policy, adapter), scores, weights = start(), iter([1, 5, 2]), []

    def validate():
        weights.append(parameters_to_vector(adapter.parameters()).detach())
        return {"mean": next(scores)}

    rl(policy, adapter, noise_examples(tmp_path), tmp_path, steps=3, validate=validate).fit()
    assert [torch.equal(parameters_to_vector(adapter.parameters()), w) for w in weights] == [False, True, False]


class Kill(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_save(self, args, state, control, **_):
        if state.global_step == self.step:
            half = Path(args.output_dir, f"checkpoint-{self.step + 1}")  # as a kill in the next write leaves it
            half.mkdir()
            (half / "trainer_state.json").write_text("{")
            raise KeyboardInterrupt


@pytest.mark.parametrize(("kind", "step"), [("rl", 2), ("rl", 3), ("rl", 5), ("sft", 2), ("sft", 3), ("pretrain", 3)])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(kind, step, tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "SAVE_EVERY_SECONDS", -1)
    examples = noise_examples(tmp_path, 4)

    def make(folder):
        if kind == "pretrain":
            return Pretrainer(newborn(), 5, folder)
        if kind == "sft":
            return SupervisedTrainer(*start(dropout=0.2), examples, Schedule(5, 2, 1e-2), folder)
        return rl(*start(), examples, folder, steps=5)

    unbroken, killed = make(tmp_path / "a"), make(tmp_path / "b")
    log = unbroken.fit()
    killed.add_callback(Kill(step))
    with pytest.raises(KeyboardInterrupt):
        killed.fit()
    resumed = make(tmp_path / "b")
    # With several threads the last bit can differ. Anything that fails to resume moves a weight by about 1e-2.
    assert [entry["loss"] for entry in resumed.fit()] == pytest.approx([entry["loss"] for entry in log], abs=1e-5)
    assert relative_error(*(parameters_to_vector(trainer.model.parameters()) for trainer in (resumed, unbroken))) < 1e-5


def test_dropout_scales_what_it_keeps_and_draws_again_for_another_step():
    source = SimpleNamespace(seed=0, rows=torch.tensor([3, 0, 3, 256]))
    layer, x = DropoutLayer(0.2, source, 0), (1 + torch.rand(1, 4, 500)).requires_grad_()
    kept = (output := layer(x)) != 0
    assert kept.float().mean().item() == pytest.approx(0.8, abs=0.04)
    assert torch.equal(kept[0, 0], kept[0, 2])
    torch.testing.assert_close(output, plain := x * kept / 0.8)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in (output, plain)))
    assert torch.equal(layer(x), output)
    source.seed = 1
    assert not torch.equal(layer(x), output)


def test_dropout_does_not_depend_on_the_micro_batches_or_on_the_parts_of_a_pass(tmp_path, monkeypatch):
    def gradients(**options):
        trainer = SupervisedTrainer(*start(**options), noise_examples(tmp_path), Schedule(1, 3, 1e-2), tmp_path)
        return first_gradients(trainer)

    dropped = gradients(dropout=0.3)
    assert relative_error(gradients(dropout=0.3, token_budget=1), dropped) < 1e-4
    assert relative_error(gradients(), dropped) > 0.1
    monkeypatch.setattr("georeason.kernels.lean.PART_BYTES", 0)
    monkeypatch.setattr("georeason.kernels.lean.LEAST_ROWS", 7)
    assert relative_error(gradients(dropout=0.3), dropped) < 1e-4
    monkeypatch.setattr(sys.modules[score.__module__], "merged", lambda *_, **__: nullcontext())  # peft's own layers
    assert relative_error(gradients(dropout=0.3), dropped) < 1e-4


def test_running_out_of_memory_halves_the_budget_and_keeps_the_gradient(tmp_path, monkeypatch):
    examples, room = noise_examples(tmp_path), [1]
    expected = first_gradients(rl(*start(), examples, tmp_path, batch=3))

    def tight_score(backbone, paths, temperature):
        if len({path.leaf.tree for path in paths}) > room[0]:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return score(backbone, paths, temperature)

    monkeypatch.setattr("georeason.train.rl.score", tight_score)
    trainer = rl(*start(token_budget=256), examples, tmp_path, batch=3)
    assert relative_error(first_gradients(trainer), expected) < 1e-4
    assert trainer.policy.token_budget < 256
    assert trainer.state.log_history[0]["sampled_tokens"] <= 3 * 4 * 8
    room[0] = 0
    with pytest.raises(InputError, match="image_tokens"):
        rl(*start(token_budget=4), examples, tmp_path).train()
