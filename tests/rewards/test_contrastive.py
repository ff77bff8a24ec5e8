import pytest
import torch
import transformers as hf
from contrastive_models import LENGTH, SIDE, write_contrastive
from support import landscape, noise_examples

from georeason.remotezero.contrastive import BACKGROUND, FAMILIES, ContrastiveVerifier
from georeason.remotezero.method import MAX_RIVALS, VerifierReward, among
from georeason.support.errors import InputError
from georeason.train.method import Method


@pytest.mark.parametrize("family", FAMILIES)
def test_a_confidence_is_the_softmax_of_the_stock_models_logits(family, tmp_path):
    folder, rivals = write_contrastive(tmp_path, family), ["the ship", "the bridge"]
    crops, queries = [landscape((70, 40), seed) for seed in range(3)], ["the ship", "a new thing", "water"]
    verdicts = ContrastiveVerifier(folder, rivals, "see {query}")(crops, queries)
    model, tokenizer = hf.AutoModel.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    for crop, query, verdict in zip(crops, queries, verdicts, strict=True):
        texts = [f"see {text}" for text in dict.fromkeys([query, *rivals, *BACKGROUND])]
        ids = tokenizer(texts, padding="max_length", max_length=LENGTH, padding_side="right")["input_ids"]
        pixels = hf.AutoImageProcessor.from_pretrained(folder)(crop.resize((SIDE, SIDE)), return_tensors="pt")
        with torch.no_grad():
            expected = model(input_ids=torch.tensor(ids), **pixels).logits_per_image.softmax(1)[0, 0].item()
        assert verdict.confidence == pytest.approx(expected, rel=1e-3)

    [smaller] = ContrastiveVerifier(folder, rivals, "see {query}", SIDE // 2)(crops[:1], ["a very long query " * 20])
    assert 0 < smaller.confidence < 1
    with pytest.raises(InputError, match="patches of 8 px"):
        ContrastiveVerifier(folder, side=20)


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llava"}')
    with pytest.raises(InputError, match="is no CLIP or SigLIP model"):
        ContrastiveVerifier(str(tmp_path))


def test_the_rivals_are_the_users_or_else_the_commonest_queries(tmp_path):
    example = noise_examples(tmp_path, 1)[0]
    examples = [example.model_copy(update={"query": query}) for query in [*map(str, range(99)), "z", "z"]]
    method = Method(rewards=[VerifierReward(), VerifierReward(verifier_rivals="the ship, a storage tank"), len])
    common, given, other = among(method, examples).rewards
    assert (common.verifier_rivals[0], len(common.verifier_rivals)) == ("z", MAX_RIVALS)
    assert common == VerifierReward().among(examples[::-1])
    assert (given.verifier_rivals, other) == (("the ship", "a storage tank"), len)
    with pytest.raises(InputError, match=r"Bad setting of VerifierReward.*verifier_side"):
        VerifierReward(verifier_side=1)
