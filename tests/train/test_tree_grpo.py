import math
import random

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from support import (
    gradients,
    noise_problems,
    plain_inputs,
    plain_logprobs,
    randomise_adapter,
    relative_error,
    tiny_backbone,
)

from georeason.data.images import open_image
from georeason.engine import Sampling, Tree
from georeason.geosolver.prm import logits_at
from georeason.geosolver.prm_trainer import PRMTrainer
from georeason.geosolver.process_data import monte_carlo_labels, soft_values
from georeason.geosolver.solver import Solver
from georeason.geosolver.tree_grpo import EntropyTree, leaf_rewards, tree_advantages
from georeason.rewards.process import largest_drop, process_aware
from georeason.train import callbacks
from georeason.train.adapters import new_adapter
from georeason.train.budget import BudgetedTrainer
from georeason.train.grpo import Groups
from georeason.train.loop import Batch, Schedule
from georeason.train.method import Method
from georeason.train.rl import RLTrainer


def branches(*paths):
    root = Tree([], None).root
    return [root.extend(tokens) for tokens in paths]


def varied(completion_ids, **_):
    return [sum(tokens) % 7 / 7 for tokens in completion_ids]


def test_the_worked_tree():
    paths, rewards = branches([0, 1], [0, 2], [0, 3], [0, 4], [0, 5, 5, 6], [0, 5, 5, 7, 8]), [1, 0, 0.8, 1, 0, 0.8]
    under = leaf_rewards(paths, rewards)
    assert [sum(under[node]) / len(under[node]) for node in paths[-1].nodes[:2]] == pytest.approx([0.6, 0.4])
    advantages = tree_advantages(paths, torch.tensor(rewards, dtype=torch.float64))
    assert advantages[-1].tolist() == pytest.approx([0, *[-0.4 / math.sqrt(2)] * 2, 0.6, 0.6])
    assert advantages[0].tolist() == pytest.approx([0, 0.8])


def test_the_drop_penalty():
    assert process_aware(0.8, [0.99, 0.966, 0.228, 0.2]) == pytest.approx(0.4)
    assert process_aware(0.8, [0.9, 0.7, 0.5, 0.4]) == process_aware(0.8, [0.1]) == process_aware(0.8, [0, 0]) == 0.8
    assert largest_drop([0.9, 0.95, 0.3, 0.01]) == 2


def test_a_token_is_right_while_a_continuation_ends_correct():
    rng = random.Random(0)
    for _ in range(200):
        tokens = list({(*rng.choices(range(2), k=rng.randint(0, 4)), 9) for _ in range(8)})
        correct = [rng.random() < 0.3 for _ in tokens]
        for path, sample in zip(tokens, monte_carlo_labels(branches(*tokens), correct), strict=True):
            winners = [other for other, right in zip(tokens, correct, strict=True) if right]
            expected = [any(other[: end + 1] == path[: end + 1] for other in winners) for end in range(len(path))]
            assert [index < sample.error for index in range(len(path))] == expected


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_tree_forks_at_its_least_certain_tokens(tmp_path, iterations):
    solver, tree = Solver(tiny_backbone("qwen3_vl"), 10), EntropyTree(iterations=iterations)
    problems = noise_problems(tmp_path, 2)
    paths = tree(solver.backbone, solver.ask(problems), Sampling(10), "ab")[1]
    assert len(paths) == tree.leaves == {1: 30, 2: 54}[iterations]
    chain, *forks = paths[:5]
    first, second = sorted(range(len(chain.nodes)), key=lambda index: -chain.entropies[index])[:2]
    assert [fork.inherited for fork in forks] == [first, first, second, second]
    assert all(fork.tokens[: fork.inherited] == chain.tokens[: fork.inherited] for fork in forks)
    [alone] = tree(solver.backbone, solver.ask(problems[1:]), Sampling(10), "b")
    assert [path.tokens for path in alone] == [path.tokens for path in paths]


@pytest.mark.parametrize("family", ["glm4v", "idefics3"])
def test_a_packed_trees_loss_and_gradients_are_its_paths(family, tmp_path):
    backbone, [problem], grown = tiny_backbone(family), noise_problems(tmp_path, 1), []
    solver, adapter, image = Solver(backbone, 8), new_adapter(backbone, 4, 8), open_image(problem.image)

    def explore(*args):
        grown.extend(EntropyTree(chains=3)(*args))
        return grown

    method = Method(explore=explore, rewards=[varied], advantages=tree_advantages)
    trainer = RLTrainer(solver, adapter, [problem], Schedule(1, 1, 0.1), tmp_path, method, temperature=0.9, beta=0.1)
    randomise_adapter(adapter)
    (loss := sum(trainer.losses(trainer.experience(Batch([problem]))))).backward()
    ours, [paths], plain = gradients(adapter), grown, 0
    adapter.zero_grad()
    advantages = tree_advantages(paths, torch.tensor(varied([path.tokens for path in paths])))
    for path, advantage in zip(paths, advantages, strict=True):
        with torch.no_grad(), adapter.disable_adapter():
            reference = plain_logprobs(backbone, image, path, 0.9)
        logprobs = plain_logprobs(backbone, image, path, 0.9)
        ratio, gap = (logprobs - logprobs.detach()).exp(), reference - logprobs
        clipped = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        plain = plain + (0.1 * (gap.exp() - gap - 1) - clipped).mean() / len(paths)
    plain.backward()
    assert loss.item() == pytest.approx(plain.item(), abs=1e-4)
    assert relative_error(ours, gradients(adapter)) < 1e-4


def prm_trainer(folder, steps=1, **options):
    solver, problems = Solver(tiny_backbone("qwen3_vl"), 8), noise_problems(folder, 2)
    rows = [{"ids": [p.id] * 2, "tokens": [[30, 31, 32], [30, 40, 41, 42]], "errors": [3, 1]} for p in problems]
    adapter, by_id = new_adapter(solver.backbone, 4, 8), {problem.id: problem for problem in problems}
    schedule = Schedule(steps, 1, 0.01, optimizer="muon")
    return PRMTrainer(solver, adapter, Dataset.from_list(rows), by_id, schedule, folder / "run", **options), rows


@pytest.mark.parametrize("outcome_only", [False, True])
def test_the_prm_loss_is_the_token_mean_of_separate_sequences(tmp_path, outcome_only):
    trainer, rows = prm_trainer(tmp_path, outcome_only=outcome_only)
    torch.nn.init.normal_(trainer.head.weight)
    backbone, losses = trainer.solver.backbone, []
    for problem in trainer.problems.values():
        for tokens, labels in (([30, 31, 32], [1.0, 1, 1]), ([30, 40, 41, 42], [1.0, 0, 0, 0])):
            inputs = plain_inputs(
                backbone, open_image(problem.image), trainer.solver.ask([problem])[0].extend(tokens).leaf
            )
            logits = trainer.head(backbone.model.model(**inputs).last_hidden_state[0, -len(tokens) :])[:, 0]
            each = F.binary_cross_entropy_with_logits(logits, torch.tensor(labels), reduction="none")
            losses.append(each[-1:] if outcome_only else each)
    assert sum(trainer.losses(Batch(rows))).item() == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)


def test_soft_values_are_a_boxs_fit_and_else_the_mean_outcome(tmp_path):
    solver, [problem] = Solver(tiny_backbone("qwen3_vl"), 200, "Think"), noise_problems(tmp_path, 1)
    [start], true, half = solver.ask([problem]), "[5,5,30,30]", "[5,5,30,17.5]"
    texts = (
        f"<think>Find\nship: {a}\nSo</think><answer>subject: {b}</answer>"
        for a, b in [(true, true), (half, "[60,40,90,60]")]
    )
    traces = [start.extend(solver.trace_tokens(text, start.tree.view)) for text in texts]
    assert soft_values(solver, problem, traces, []) == [
        pytest.approx(v, abs=0.01) for v in ([0.5, 1, 1], [0.5, 0.5, 0])
    ]


def test_the_ranking_loss_is_added_for_each_problems_pairs(tmp_path):
    trainer, rows = prm_trainer(tmp_path, ranking=0.5)
    torch.nn.init.normal_(trainer.head.weight)
    ranked, expected = sum(trainer.losses(Batch(rows))).item(), []
    for start in trainer.solver.ask(list(trainer.problems.values())):
        ends = [start.extend(tokens).leaf for tokens in rows[0]["tokens"]]
        right, wrong = logits_at(trainer.solver.backbone, trainer.head, ends).tolist()
        expected.append(math.log(1 + math.exp(wrong - right)))
    trainer.ranking = 0
    assert ranked - sum(trainer.losses(Batch(rows))).item() == pytest.approx(0.5 * sum(expected) / 2, abs=1e-4)


def budgeted_trainer(folder, steps):
    solver, method = Solver(tiny_backbone("qwen3_vl"), 6), Method(explore=Groups(4), rewards=[varied])
    models = (
        solver,
        new_adapter(solver.backbone, 4, 8),
        noise_problems(folder, 2),
        Schedule(100, 1, 0.01),
        folder / "run",
    )
    return BudgetedTrainer(*models, method, budget=24 * steps - 5, warmup=0.3, temperature=1.0, beta=0.0), None


@pytest.mark.parametrize("make", [prm_trainer, budgeted_trainer])
def test_an_interrupted_run_ends_with_the_same_weights(make, tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "SAVE_EVERY_SECONDS", -1)
    for name in "ab":
        (tmp_path / name).mkdir()
    unbroken, broken = make(tmp_path / "a", 5)[0], make(tmp_path / "b", 5)[0]
    assert len(unbroken.fit()) == 5
    losses = broken.losses
    broken.losses = lambda batch: losses(batch) if broken.state.global_step < 3 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        broken.fit()
    for _ in range(2):  # the second finds it finished
        resumed = make(tmp_path / "b", 5)[0]
        assert len(resumed.fit()) == 5
        torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=1e-4, rtol=0)
