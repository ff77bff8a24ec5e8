"""Tiny random CLIP and SigLIP checkpoints, saved as the published ones are."""

import string

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SIDE, PATCH, LENGTH = 32, 8, 48


def write_contrastive(folder, family="clip"):
    words = ["<pad>", "<unk>", *string.ascii_lowercase, ".", " ", "<end>"]
    end, letters = len(words) - 1, Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    letters.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    letters.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", end)])
    hf.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<pad>").save_pretrained(folder)
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    marks = {"bos_token_id": None, "eos_token_id": end, "pad_token_id": 0}
    text = layers | marks | {"vocab_size": len(words), "max_position_embeddings": LENGTH}
    sizes = {"num_patches": (SIDE // PATCH) ** 2} if family == "siglip2" else {"image_size": SIDE}
    config = hf.AutoConfig.for_model(family, text_config=text, vision_config=layers | sizes | {"patch_size": PATCH})
    torch.manual_seed(0)
    model, square = hf.AutoModel.from_config(config), {"height": SIDE, "width": SIDE}
    model.logit_scale.data.fill_(2)
    model.save_pretrained(folder)
    images = {
        "clip": lambda: hf.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=square),
        "siglip": lambda: hf.SiglipImageProcessor(size=square),
        "siglip2": lambda: hf.Siglip2ImageProcessor(patch_size=PATCH, max_num_patches=sizes["num_patches"]),
    }
    images[family]().save_pretrained(folder)
    return str(folder)
