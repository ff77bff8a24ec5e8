import pytest
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import BertConfig

from georeason.backbones import load_backbone
from georeason.errors import InputError
from georeason.train.lora import new_adapter


def test_lora_covers_the_language_model_and_nothing_else(backbone):
    decoder = backbone.model.get_decoder()
    linears = {module for module in decoder.modules() if isinstance(module, nn.Linear)}
    adapter = new_adapter(backbone, rank=2, alpha=4)
    assert {module.base_layer for module in adapter.modules() if isinstance(module, LoraLayer)} == linears


def test_an_unsupported_architecture_is_named(tmp_path):
    BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="bert"):
        load_backbone(str(tmp_path), 16)
