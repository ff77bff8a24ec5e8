"""The losses and the other options of an update, against stock TRL and worked values."""

import math
from dataclasses import replace
from functools import partial
from typing import get_args

import pytest
import torch
from support import gradients, noise_examples, randomise_adapter, relative_error, tiny_backbone
from torch.nn.utils import parameters_to_vector
from transformers import TrainerCallback

from georeason.bench.peer import trl_dataset, trl_trainer
from georeason.engine import score
from georeason.engine.policy import Policy
from georeason.geosolver.tree_grpo import tree_advantages
from georeason.settings.rl import UpdateConfig
from georeason.support.errors import InputError
from georeason.train import callbacks, losses, rollouts
from georeason.train.adapters import new_adapter
from georeason.train.experience import Group
from georeason.train.grpo import Groups
from georeason.train.loop import Batch, Schedule
from georeason.train.losses import LOSSES, Tokens, chosen_loss, clipped_tokens
from georeason.train.method import Method
from georeason.train.rl import RLTrainer

slow = pytest.mark.slow


def varied(completion_ids, id, **_):
    """Its spread differs between groups."""
    return [sum(tokens) % 5 * (1 + int(name[-1])) for tokens, name in zip(completion_ids, id, strict=True)]


def partly(completion_ids, **_):
    return [None if len(tokens) == 2 else sum(tokens) % 5 for tokens in completion_ids]


def start(token_budget=1):
    backbone = tiny_backbone("qwen3_vl", num_hidden_layers=1)
    backbone.masked_tokens = backbone.masked_tokens[:0]  # TRL has no such mask
    randomise_adapter(adapter := new_adapter(backbone, rank=4, alpha=8))
    return Policy(backbone, 8, "Find: ", token_budget), adapter


def completions(name):
    """They share beginnings, and their lengths differ within and between groups."""
    number = int(name[-1])
    return [[40, *range(50 + 7 * row + number, 50 + 8 * row + 2 * number + 1)] for row in range(4)]


def written(backbone, starts, sampling, seeds):
    groups = Groups(1)(backbone, starts, replace(sampling, max_new_tokens=1), seeds)
    return [
        [replace(path, leaf=path.start.extend(tokens).leaf) for tokens in completions(seed[2])]
        for [path], seed in zip(groups, seeds, strict=True)
    ]


def ours(examples, folder, method, steps=1, rate=0.5, token_budget=1, beta=0.5, **options):
    schedule, settings = Schedule(steps, 2, rate), {"temperature": 0.9, "beta": beta, "record": folder}
    return RLTrainer(
        *start(token_budget), examples, schedule, folder / "saved", method, options=UpdateConfig(**options), **settings
    )


def gradients_of_updates(trainer):
    """By plain SGD: Adam's first update is the gradient's sign, which would turn rounding into whole steps."""
    found = []

    class Grab(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            found.append(gradients(trainer.model))

        def on_step_end(self, args, state, control, **_):
            control.should_save = False

    randomise_adapter(trainer.model, seed=1)  # away from the reference, so that the KL term has a gradient
    trainer.args.max_grad_norm, trainer.args.optim, trainer.args.lr_scheduler_type = 0, "sgd", "constant"
    trainer.add_callback(Grab())
    trainer.train()
    return found


def beside_trl(folder, reward=varied, beta=0.5, rate=0.5, **options):
    """Assert that every update has TRL's gradient. Returns both logs' last entries."""
    examples = noise_examples(folder, 2)
    trainer = ours(examples, folder, Method(explore=written, rewards=[reward]), rate=rate, beta=beta, **options)
    policy, adapter = start()
    dataset = trl_dataset(policy, examples, [[], []]).add_column("id", [example.id for example in examples])
    settings = {"rewards": [reward], "generations": 4, "micro_batch": 4, "options": UpdateConfig(**options)}
    peer = trl_trainer(policy, adapter, dataset, Schedule(1, 2, rate), folder, temperature=0.9, beta=beta, **settings)
    peer._generate_single_turn = lambda *_: ([tokens for e in examples for tokens in completions(e.id)], None, None)
    errors = list(map(relative_error, gradients_of_updates(trainer), gradients_of_updates(peer)))
    assert len(errors) == options.get("grpo_updates", 1) and max(errors) < 1e-4
    return trainer.state.log_history[0], peer.state.log_history[-2]


@slow
@pytest.mark.parametrize("loss", LOSSES)
def test_one_update_has_the_gradients_of_trl(loss, tmp_path):
    log, theirs = beside_trl(tmp_path, grpo_loss=loss)
    assert log["loss"] == pytest.approx(theirs["loss"], abs=1e-4)


@slow
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("grpo", {}),
        ("dr_grpo", {"grpo_clip_low": 0.1, "grpo_scaling": "none", "rate": 0.2}),
        ("dapo", {"beta": 0}),
        ("gspo", {"grpo_clip_low": 0.2, "grpo_clip_high": 0.3}),
        ("gspo", {"rate": 5e-4}),
        ("cispo", {"grpo_clip_high": 0.1}),
        ("sapo", {"rate": 0.1}),
    ],
)
def test_two_updates_have_the_gradients_of_trl_where_clipping_binds(loss, options, tmp_path):
    log, theirs = beside_trl(tmp_path, grpo_loss=loss, grpo_updates=2, **options)
    if loss in ("cispo", "sapo"):
        assert log["clipped"] == 0 and theirs.get("cispo_clip_ratio", 1) > 0
    else:
        assert theirs["clip_ratio/low_mean"] > 0 and theirs["clip_ratio/high_mean"] > 0 and 0 < log["clipped"] < 1


@slow
@pytest.mark.parametrize(("scaling", "reward"), [("batch", varied), ("batch", partly), ("group", partly)])
def test_scaling_and_missing_rewards_have_the_gradients_of_trl(scaling, reward, tmp_path):
    log, theirs = beside_trl(tmp_path, reward, grpo_scaling=scaling)
    assert log[f"rewards/{reward.__name__}"] == pytest.approx(theirs[f"rewards/{reward.__name__}/mean"])


def worked_tokens():
    """A good path of one token whose probability rose by half, and a bad one of two: halved, and unchanged."""
    logprobs = torch.tensor([0.6, 0.2, 0.4]).log().requires_grad_()
    old, advantages = torch.full((3,), 0.4).log(), torch.tensor([1.0, -1, -1])
    return Tokens(logprobs, advantages, torch.zeros(3), [1, 2], 2, old, mean_length=1.5, max_length=10)


@pytest.mark.parametrize(
    ("name", "value", "clipped"),
    [
        ("grpo", (-1.2 + (0.8 + 1) / 2) / 2, [True, True, False]),
        ("dr_grpo", (-1.2 + 0.8 + 1) / 20, [True, True, False]),
        ("dapo", (-1.28 + 0.8 + 1) / 3, [True, True, False]),
        ("gspo", (-1.0004 + 0.9997) / 2, [True, True, True]),
        ("cispo", (-1.5 * math.log(0.6) + 0.5 * math.log(0.2) + math.log(0.4)) / 3, [False] * 3),
        ("sapo", (-4 / (1 + math.exp(-0.5)) + (4 / (1 + math.exp(0.525)) + 2) / 2.1) / 2, [False] * 3),
    ],
)
def test_worked_values(name, value, clipped):
    assert LOSSES[name](worked_tokens()).item() == pytest.approx(value, abs=1e-6)
    assert clipped_tokens(LOSSES[name], worked_tokens()) == clipped


def test_the_settings_choose_and_clip_a_loss_but_never_drop_the_users():
    def mine(tokens, high=0.0):
        return high

    assert get_args(UpdateConfig.model_fields["grpo_loss"].annotation) == tuple(LOSSES)
    assert chosen_loss(losses.dapo_loss, UpdateConfig()) is losses.dapo_loss
    assert chosen_loss(mine, UpdateConfig(grpo_clip_high=3))(None) == 3
    with pytest.raises(InputError, match="own loss"):
        chosen_loss(mine, UpdateConfig(grpo_loss="dapo"))
    with pytest.raises(InputError, match=r"sapo_loss.*grpo_clip_low"):
        chosen_loss(losses.grpo_loss, UpdateConfig(grpo_loss="sapo", grpo_clip_low=0.1))


def test_scaling_serves_a_trees_advantages_too(tmp_path):
    [example], (policy, _) = noise_examples(tmp_path, 1), start()
    [root] = policy.ask([example])
    paths = [root.extend(tokens) for tokens in ([1, 2], [1, 3], [4])]
    group = Group(example, paths, [], [], torch.tensor([0.0, 2, 4]))
    advantages = partial(group.advantages, tree_advantages, step_scores=torch.tensor([0.0, 4, 8]))
    for scaling, divisor in (("none", 1), ("group", 2.0001), ("batch", 4.0001)):
        torch.testing.assert_close(torch.cat(advantages(scaling)), torch.cat(advantages("method")) / divisor)


@slow
def test_later_updates_reuse_the_first_even_if_memory_runs_out(tmp_path, monkeypatch):
    examples, calls = noise_examples(tmp_path, 2), []
    make = partial(ours, examples, tmp_path, Method(explore=written, rewards=[varied]), token_budget=128)
    expected = gradients_of_updates(make(grpo_loss="dapo", grpo_updates=2))

    def tight_score(backbone, paths, temperature):
        calls.append((torch.is_grad_enabled(), len(paths)))
        if len(calls) > 2 and len(paths) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return score(backbone, paths, temperature)

    monkeypatch.setattr("georeason.train.rl.score", tight_score)
    found = gradients_of_updates(make(grpo_loss="dapo", grpo_updates=2))
    assert max(map(relative_error, found, expected)) < 1e-4
    assert calls[:3] == [(False, 8), (True, 8), (True, 8)] and calls[-2:] == [(True, 4)] * 2
    assert all(with_gradients for with_gradients, _ in calls[1:])


@slow
def test_dynamic_sampling_replaces_only_equal_groups_and_counts_their_tokens(tmp_path):
    examples, asked = noise_examples(tmp_path, 3), []

    def reward(id, **_):
        asked.append(id[::4])
        return [row % 4 * (name == "train0" or len(asked) == 3) for row, name in enumerate(id)]

    trainer = ours(examples, tmp_path, Method(explore=Groups(4), rewards=[reward]), grpo_resamples=50)
    trainer.record, trainer.train_dataset = None, examples[1:]
    batch = trainer.experience(Batch(examples[:2]))
    assert list(map(len, asked)) == [2, 1, 1] and len(batch.items) == 8
    assert all(advantage.all() for advantage in batch.advantages)
    assert [equal for figures in batch.measured for equal in figures["equal_groups"]] == [False, True, True, False]
    assert sum(len(figures["sampled_tokens"]) for figures in batch.measured) == 16

    trainer.options = UpdateConfig(grpo_resamples=2)  # from now on, no try succeeds
    batch = trainer.experience(Batch(examples[1:]))
    assert list(map(len, asked[3:])) == [2, 2, 2] and not torch.cat(batch.advantages).any()


@slow
def test_a_resumed_run_with_every_option_has_the_same_weights_and_rollouts(tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "SAVE_EVERY_SECONDS", -1)
    monkeypatch.setattr(rollouts, "STEPS", 2)
    examples = noise_examples(tmp_path, 3)
    method = Method(explore=Groups(2), rewards=[lambda completion_ids, **_: [x[0] % 2 for x in completion_ids]])
    options = {"grpo_loss": "dapo", "grpo_updates": 2, "grpo_scaling": "batch", "grpo_resamples": 1}
    unbroken, killed, resumed = (ours(examples, tmp_path / name, method, 6, 0.01, **options) for name in "abb")
    unbroken.fit()
    killed.losses = lambda batch, losses=killed.losses: losses(batch) if killed.state.global_step < 4 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        killed.fit()
    with killed.record.path.open("a") as file:
        file.write('{"step": 6, "gro')
    assert {row["step"] for row in rollouts.read_rollouts(tmp_path / "b")} == {1, 5}
    resumed.fit()
    assert relative_error(*(parameters_to_vector(each.model.parameters()) for each in (resumed, unbroken))) < 1e-5
    assert resumed.record.path.read_text() == unbroken.record.path.read_text()
    assert [row["step"] for row in rollouts.read_rollouts(tmp_path / "b")] == [1] * 4 + [5] * 4 + [6] * 2
