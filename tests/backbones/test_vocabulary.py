import random
import string

import torch
from transformers import GPT2Tokenizer

from georeason.backbones import load_backbone, tiny, wrap
from georeason.backbones.smolvlm import SmolVLM
from georeason.demo import vocabulary

KEPT, OTHER = "the airplane nearest to the harbor", "zeppelin over 机场"


def bpe_model(monkeypatch):
    """Like SmolVLM's, its tokenizer is a byte-level BPE, with the end and image tokens after all the words."""
    rng = random.Random(0)
    noise = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(200)]
    tokenizer = GPT2Tokenizer().train_new_from_iterator([*noise * 3, KEPT, KEPT, OTHER, OTHER], 2000)
    marks = ["<|im_start|>", "<end_of_utterance>", *SmolVLM.media_tokens]
    tokenizer.add_special_tokens({"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"})
    tokenizer.add_special_tokens({"extra_special_tokens": marks})
    monkeypatch.setattr(tiny, "piece_tokenizer", lambda *_: tokenizer)
    return wrap(*tiny.random_model("idefics3"), 4)


def test_a_cut_vocabulary_keeps_its_words_and_their_logits_and_spells_any_text(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "COMMON", 300)
    bpe_model(monkeypatch).save(tmp_path / "whole")
    whole, cutting = (load_backbone(str(tmp_path / "whole"), 4) for _ in range(2))
    vocabulary.cut_vocabulary(cutting, [KEPT])
    cutting.save(tmp_path / "cut")
    cut = load_backbone(str(tmp_path / "cut"), 4)

    assert len(cut.tokenizer) == cut.head.out_features < len(whole.tokenizer) / 2
    assert cut.tokenizer.tokenize(KEPT) == whole.tokenizer.tokenize(KEPT)
    assert len(cut.tokenizer.tokenize(OTHER)) > len(whole.tokenizer.tokenize(OTHER))
    assert cut.decode(cut.tokenizer.encode(OTHER)) == OTHER
    assert cut.tokenizer.convert_ids_to_tokens(cut.stop_tokens) == ["<|im_end|>"]
    assert cut.tokenizer.convert_ids_to_tokens(cut.model.config.image_token_id) == "<image>"
    rows = whole.tokenizer.convert_tokens_to_ids(cut.tokenizer.convert_ids_to_tokens(range(len(cut.tokenizer))))
    before, after = (b.model(torch.tensor([b.tokenizer.encode(KEPT)])).logits for b in (whole, cut))
    torch.testing.assert_close(after, before[..., rows])
