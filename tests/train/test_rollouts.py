"""Reward functions' whole signature, and the record of what they gave."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest
from support import PAIR, noise_examples, tiny_backbone

from georeason.evaluation.rollouts import draw_rollouts
from georeason.pipeline.api import train_rl
from georeason.rewards.functions import call_rewards
from georeason.support.errors import InputError
from georeason.train import rollouts
from georeason.train.grpo import Groups
from georeason.train.method import Method
from georeason.train.rollouts import RolloutRecord, read_rollouts


def test_asynchronous_rewards_run_together_on_one_loop_even_inside_another():
    barrier = asyncio.Barrier(2)  # it passes only if both wait at once, and is bound to the first loop that it meets

    async def first(**_):
        await asyncio.wait_for(barrier.wait(), 5)
        return [1, None]

    class Second:
        async def __call__(self, **_):
            return [value and value + 1 for value in await first()]

    def plain(**_):
        return np.array([3, 4])

    async def notebook_cell():
        return call_rewards([first, plain, Second()], completions="ab")

    expected = {"first": [1, None], "plain": [3, 4], "Second": [2, None]}
    assert asyncio.run(notebook_cell()) == expected == call_rewards([first, plain, Second()], completions="ab")


def test_an_asynchronous_rewards_faults_reach_the_caller():
    async def failing(**_):
        raise TimeoutError("no judge")

    async def forgetful(**_):
        pass

    with pytest.raises(TimeoutError, match="no judge"):
        call_rewards([failing], completions="ab")
    with pytest.raises(InputError, match="forgetful returned None"):
        call_rewards([forgetful], completions="ab")


@pytest.mark.slow
def test_a_run_records_what_its_rewards_saw_and_gave(tmp_path):
    async def judge(completions, completion_ids, log_extra, **_):
        log_extra("seen", [completion[0]["content"] for completion in completions])
        log_extra("sum", np.array(list(map(sum, completion_ids))))
        return [sum(tokens) % 7 for tokens in completion_ids]

    def careless(completions, log_extra, **_):
        log_extra("note", ["one"])
        return [0] * len(completions)

    tiny_backbone("qwen3_vl", num_hidden_layers=1).save(model := tmp_path / "model")
    examples = noise_examples(tmp_path, 5)
    settings = {"grpo_steps": 2, "grpo_prompts": 5, "grpo_validations": 0, "image_tokens": 16, "max_new_tokens": 4}
    settings |= {"grpo_loss": "gspo", "grpo_updates": 2, "grpo_scaling": "none"}
    run = train_rl(model, examples, Method(explore=Groups(3), rewards=[judge]), tmp_path / "run", **settings)
    rows = read_rollouts(run)
    assert [(row["step"], row["group"]) for row in rows[::3]] == [(step, n) for step in (1, 2) for n in range(4)]
    for first in range(0, len(rows), 3):
        rewards = np.array([row["extra"]["sum"] % 7 for row in rows[first : first + 3]])
        assert [row["rewards"] for row in rows[first : first + 3]] == [{"judge": reward} for reward in rewards]
        assert [row["advantage"] for row in rows[first : first + 3]] == pytest.approx(
            rewards - rewards.mean(), abs=1e-5
        )
    assert all(row["completion"] == row["extra"]["seen"] for row in rows)
    assert [entry["step"] for entry in run.log] == [1, 2] and "clipped" in run.log[0]
    with pytest.raises(InputError, match="1 values of 'note'"):
        train_rl(model, examples, Method(explore=Groups(3), rewards=[careless]), tmp_path / "other", **settings)


def test_a_long_run_keeps_a_bounded_number_of_even_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(RolloutRecord, "_lines", lambda _, step, *__: [json.dumps({"step": step}) + "\n"])
    record = RolloutRecord(None, tmp_path)
    for step in range(2577):
        record.add(SimpleNamespace(global_step=step, max_steps=2577), [(0, None, None)])
        assert record.path.read_text().count("\n") <= rollouts.STEPS + 1
    assert [row["step"] for row in read_rollouts(tmp_path)] == [*range(1, 2577, 32), 2577]


def test_a_group_is_drawn_on_its_image_best_first_and_equal_samples_once(tmp_path):
    examples = noise_examples(tmp_path, 2)
    good = {"completion": "$\\x$ " + "long " * 99 + "END", "entities": PAIR, "rewards": {"iou": 1, "other": None}}
    bad = {"completion": "no idea", "entities": [], "rewards": {"iou": 0}}
    rows = [{"step": 1, "group": 0, "id": "train0", "advantage": 0} | bad]
    rows += [{"step": 9, "group": 0, "id": "train0", "advantage": 0} | bad]
    samples = ((bad, -0.5), (good, 1), (bad, -0.5))
    rows += [{"step": 9, "group": 1, "id": "train1", "advantage": value} | sample for sample, value in samples]
    with pytest.raises(InputError, match=r"rollouts\.jsonl does not exist"):
        draw_rollouts(tmp_path, examples)
    (tmp_path / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    best, worst = draw_rollouts(tmp_path, examples).axes
    assert (best.get_title(), worst.get_title()) == ("Advantage +1.00: iou 1", "Advantage -0.50: iou 0 (2 samples)")
    assert (len(best.patches), len(worst.patches)) == (4, 2)  # the two true boxes, and the sample's
    assert best.get_xlabel().startswith("$\\x$") and best.get_xlabel().endswith("END")
    assert len(draw_rollouts(tmp_path, examples, step=3).axes) == 1
    with pytest.raises(InputError, match=r"Choose from \[0, 1\]"):
        draw_rollouts(tmp_path, examples, group=2)
    with pytest.raises(InputError, match="train1"):
        draw_rollouts(tmp_path, examples[:1])
