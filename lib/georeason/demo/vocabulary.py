"""A smaller vocabulary for the cut-down SmolVLM, whose output layer would take twice the work of its other layers."""

import json
from collections.abc import Iterable

import torch
from tokenizers import Tokenizer
from torch import nn

from georeason.backbones import Backbone

COMMON = 2048  # the first tokens stay: every byte and the commonest pieces, which can spell any text


@torch.no_grad()
def cut_vocabulary(backbone: Backbone, texts: Iterable[str]) -> None:
    """The words of `texts` keep their tokens, and so do added tokens. Save the model and load it anew after this."""
    model, tokenizer, stops = backbone.model, backbone.tokenizer, backbone.stop_tokens
    if len(tokenizer) <= COMMON:
        return
    state, ids = json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.get_vocab()
    bpe, added = state["model"], state["added_tokens"]
    words = {word for text in texts for word in text.split()}
    kept = {token for word in words for token in tokenizer.tokenize(f"{word} {word}")}
    kept |= {token for token, number in ids.items() if number < COMMON} | {token["content"] for token in added}
    for first, second in reversed(bpe["merges"]):  # a token can only be reached through its parts
        if first + second in kept:
            kept |= {first, second}

    rows = sorted(ids[token] for token in kept)
    moved = {old: new for new, old in enumerate(rows)}
    bpe["vocab"] = {token: moved[number] for token, number in bpe["vocab"].items() if token in kept}
    bpe["merges"] = [pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= kept]
    state["added_tokens"] = [token | {"id": moved[token["id"]]} for token in added]
    tokenizer._tokenizer = Tokenizer.from_str(json.dumps(state))

    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight = nn.Parameter(layer.weight[rows])
    model.config.vocab_size = model.config.text_config.vocab_size = len(rows)
    model.config.image_token_id = moved[model.config.image_token_id]
    model.generation_config.eos_token_id = [moved[token] for token in stops]
