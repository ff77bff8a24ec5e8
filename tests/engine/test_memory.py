import pytest
import torch
from support import noise_examples, plain_logprobs, randomise_adapter, tiny_backbone

from georeason.data.images import open_image
from georeason.engine import KVCache, Sampling, grow, hidden_states, regrow
from georeason.engine.pack import pack
from georeason.engine.policy import Policy
from georeason.train.adapters import new_adapter


def test_forks_from_a_memory_are_the_plain_models(backbone, tmp_path):
    randomise_adapter(new_adapter(backbone, 4, 8))
    examples, memory, sampling = noise_examples(tmp_path, 2), KVCache(), Sampling(9)
    starts = Policy(backbone, 9).ask(examples)
    chains = grow(backbone, starts * 2, sampling, range(4), memory)
    before, stems = memory.passed, [chain.before(min(3, len(chain.nodes) - 1)) for chain in chains[1:]]
    forks = regrow(backbone, stems, sampling, "abc", memory)
    again = len(pack([stem.leaf for stem in stems]).tokens) if backbone.recurrent_layers else 0
    assert memory.passed - before == again + sum(fork.sampled - 1 for fork in forks)  # the last token is never fed back
    assert [fork.tokens for fork in forks] == [fork.tokens for fork in regrow(backbone, stems, sampling, "abc")]
    for fork, example in zip(forks, [examples[1], *examples], strict=True):
        with torch.no_grad():
            plain = plain_logprobs(backbone, open_image(example.image), fork)
        assert len(fork.tokens) <= 9
        assert fork.logprobs == pytest.approx(plain.tolist(), abs=1e-4)


def test_a_memory_takes_new_images_and_frees_what_is_left_out(tmp_path):
    backbone, memory = tiny_backbone("qwen3_vl"), KVCache()
    a, b, c = Policy(backbone, 9).ask(noise_examples(tmp_path))
    long, short = a.extend(range(20, 40)).leaf, a.extend([50]).leaf
    for nodes in ([long], [b, long, short], [c, b.extend([7, 8]).leaf], [short, c], [c]):
        torch.testing.assert_close(
            hidden_states(backbone, nodes, memory), hidden_states(backbone, nodes), atol=1e-4, rtol=0
        )
    assert memory.size == len(memory.hidden[0]) == len(c.tree)


def test_a_seed_of_none_is_greedy_among_sampled_rows(tmp_path):
    backbone = tiny_backbone("qwen3_vl")
    [start] = Policy(backbone, 9).ask(noise_examples(tmp_path, 1))
    mixed = grow(backbone, [start] * 2, Sampling(9), [None, 1])
    assert mixed[0].tokens == grow(backbone, [start], Sampling(9))[0].tokens != mixed[1].tokens
