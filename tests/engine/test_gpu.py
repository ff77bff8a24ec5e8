"""The engine's CUDA branches on a simulated GPU, in bf16, against the CPU's path in fp32."""

import copy

import pytest
import simulated_gpu as gpu
import torch
from support import FAMILIES, gradients, noise_examples, randomise_adapter, relative_error, tiny_backbone

from georeason.engine import KVCache, Sampling, grow, pool, regrow, score
from georeason.engine.policy import Policy
from georeason.kernels import flash, fused, proofs
from georeason.train.adapters import FrozenAdapter, new_adapter

pytestmark = pytest.mark.slow

BF16_NOISE = 0.03  # the mean gap of log-probabilities


def on_gpu(family="qwen2_5_vl", **text):
    backbone = tiny_backbone(family, **text)
    gpu.move(backbone.model)
    return backbone


def adapted(backbone):
    randomise_adapter(adapter := new_adapter(backbone, rank=4, alpha=8))
    return adapter


def gap(rollouts, expected):
    sampled = torch.tensor([value for rollout in rollouts for value in rollout.logprobs])
    return (sampled - torch.cat(expected).detach().cpu()).abs().mean()


def test_the_simulation_refuses_what_cuda_refuses():
    with gpu.simulated():
        there, here = torch.ones(3, device=gpu.DEVICE), torch.ones(3)
        for wrong in (lambda: there + here, lambda: here[there.long()], lambda: torch.cat([there, here]), there.numpy):
            with pytest.raises((RuntimeError, TypeError)):
                wrong()
        assert (there[torch.tensor([0])] + torch.tensor(1.0)).cpu().numpy() == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_forks_and_gradients_are_those_of_the_cpu(family, tmp_path):
    """More rollouts than rows, which end at different tokens, and then forks through a memory."""
    backbone, examples = tiny_backbone(family), noise_examples(tmp_path, 2)
    adapter, sampling, memory = adapted(backbone), Sampling(7, 0.7), KVCache()
    backbone.stop_tokens = list(range(20, 60))
    plain = copy.deepcopy(backbone)
    gpu.move(backbone.model)
    for weight in adapter.parameters():
        weight.data = gpu.put(weight.data.float(), True) if weight.requires_grad else weight.data
    with gpu.simulated():
        starts = Policy(backbone, 7, "Find: ").ask(examples)
        first = grow(backbone, starts * 5, sampling, range(10), memory)
        passed, stems = memory.passed, [rollout.before(len(rollout.nodes) // 2) for rollout in first[:4]]
        rollouts = first + regrow(backbone, stems, sampling, "abcd", memory)
        assert memory.passed - passed <= sum(fork.sampled for fork in rollouts[10:]) or backbone.recurrent_layers
        adapter.train().activation_checkpointing_enable()
        torch.cat(scored := score(backbone, rollouts, 0.7)).sum().backward()
        assert not proofs.turned_off
        fast = {"flash attention", "compiled layers", "CUDA graphs"}
        assert ({path for path, _ in proofs.errors} >= fast) == backbone.plain_attention
    on_cpu = dict(zip(starts, Policy(plain, 7, "Find: ").ask(examples), strict=True))
    expected = score(plain, [on_cpu[rollout.start].extend(rollout.tokens) for rollout in rollouts], 0.7)
    torch.cat(expected).sum().backward()
    assert gap(rollouts, expected) < 2 * BF16_NOISE and gap(rollouts, scored) < BF16_NOISE
    assert relative_error(gradients(adapter), gradients(plain.model)) < (0.2 if backbone.recurrent_layers else 0.1)
    assert len({len(rollout.nodes) for rollout in rollouts}) > 2
    assert [r.finished for r in rollouts] == [r.tokens[-1] in backbone.stop_tokens for r in rollouts]
    assert all(rollout.finished or len(rollout.nodes) == 7 for rollout in rollouts)


def test_a_dropped_move_to_the_device_fails(tmp_path, monkeypatch):
    backbone, make = on_gpu(), flash.FlashTreeAttention.__init__

    def forgetful(self, *args):
        make(self, *args)
        self.keys = self.keys.cpu()

    with gpu.simulated():
        [start] = Policy(backbone, 4).ask(noise_examples(tmp_path, 1))
        score(backbone, [start.extend([5])])
        monkeypatch.setattr(flash.FlashTreeAttention, "__init__", forgetful)
        with pytest.raises(RuntimeError, match="same device"):
            score(backbone, [start.extend([5])])


def test_graphs_are_reused_and_follow_the_adapter(tmp_path):
    backbone = on_gpu()
    backbone.stop_tokens = list(range(20, 50))
    with gpu.simulated():
        adapter, starts = adapted(backbone), Policy(backbone, 6).ask(noise_examples(tmp_path))
        earlier, first = FrozenAdapter.copy_of(adapter), grow(backbone, starts * 2, Sampling(6), range(6))
        for step in range(8):
            randomise_adapter(adapter, step)
            chosen, temperature = starts[: 3 - step % 2] * 2, 0.5 + step / 10
            rollouts = grow(backbone, chosen, Sampling(6, temperature), range(10 * step, 10 * step + len(chosen)))
            assert gap(rollouts, score(backbone, rollouts, temperature)) < BF16_NOISE
            with earlier():  # as a KL reference is read between steps
                assert gap(first, score(backbone, first)) < BF16_NOISE
        assert gpu.counts["graphs"] == len(pool.ROWS)
        with earlier():
            rollouts = grow(backbone, starts, Sampling(6), range(3))
            assert gap(rollouts, score(backbone, rollouts)) < BF16_NOISE


def test_decoding_waits_for_the_host_at_most_once_a_token(tmp_path):
    """With rotary embeddings that look at the positions, as InternVL's do."""
    backbone, syncs = on_gpu("internvl", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e6}), []
    backbone.stop_tokens = []
    with gpu.simulated():
        starts = Policy(backbone, 4).ask(noise_examples(tmp_path, 1)) * 2
        for length in (20, 4, 20):
            gpu.counts["syncs"] = 0
            grow(backbone, starts, Sampling(length), range(2))
            syncs.append(gpu.counts["syncs"])
        assert not proofs.turned_off
    assert 0 < syncs[2] - syncs[1] <= 16 / 2


def test_each_layer_of_tower_and_language_model_makes_one_attention_call(tmp_path):
    backbone = on_gpu()
    with gpu.simulated():
        policy = Policy(backbone, 4)
        for split in ("val", "test"):  # the first time, the proofs make calls too
            gpu.counts["flash"] = 0
            starts = policy.ask(noise_examples(tmp_path, 3 if split == "test" else 1, split))
            score(backbone, [start.extend([token, 7]) for start in starts for token in (5, 6)])
        assert gpu.counts["flash"] == 2 + 2
    assert backbone.model.config.vision_config._attn_implementation == "sdpa"


def test_layers_are_checkpointed_only_when_memory_is_short(tmp_path, monkeypatch):
    backbone, found = on_gpu(), []
    with gpu.simulated():
        adapter, [start] = adapted(backbone), Policy(backbone, 4).ask(noise_examples(tmp_path, 1))
        for free in (gpu.MEMORY, 0):
            monkeypatch.setattr(fused, "free_bytes", lambda device, free=free: free)
            adapter.zero_grad()
            score(backbone, [start.extend([5, 6])])[0].sum().backward()
            assert [layer.checkpointed for layer in fused.fused_layers(backbone, False)] == [not free] * 2
            found.append(gradients(adapter))
        assert torch.equal(*found)


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


def not_causal(*args, **options):
    return gpu.varlen_attn(*args, **options | {"window_size": (-1, 4096)})


@pytest.mark.parametrize(
    ("path", "name", "broken", "cause"),
    [
        ("flash attention", "kernels.flash.varlen_attn", not_causal, "differs from the plain"),
        ("compiled layers", "kernels.fused._compiled", lambda case: no_compiler, "C compiler"),
        ("CUDA graphs", "engine.pool.record_graph", lambda work: lambda: None, "differs from the plain"),
    ],
)
def test_a_broken_fast_path_is_turned_off_and_changes_no_result(path, name, broken, cause, tmp_path, capsys):
    backbone, examples, runs = on_gpu(), noise_examples(tmp_path, 2), []
    for breaking in (False, True):
        with gpu.simulated(), pytest.MonkeyPatch.context() as patch:
            if breaking:
                patch.setattr(f"georeason.{name}", broken)
            adapter, starts = adapted(backbone), Policy(backbone, 5).ask(examples)
            runs.append(rollouts := grow(backbone, starts, Sampling(5)))
            assert gap(rollouts, score(backbone, rollouts)) < BF16_NOISE
            assert list(proofs.turned_off) == [path] * breaking
            adapter.unload()
    assert [rollout.tokens for rollout in runs[0]] == [rollout.tokens for rollout in runs[1]]
    printed = capsys.readouterr().out
    assert printed.count(f"Going on without {path}") == 1 and cause in printed
