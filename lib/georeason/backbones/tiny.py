"""Small random models of the real classes, with the real processor classes. They need no download.

Each has the traits of its family's published files that are easy to get wrong: InternVL's head has no row for its
last token, GLM's config is flat and `</answer>` ends its turn, and LLaVA-1.5's tokenizer begins a text with a space.
"""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from georeason.backbones.internvl import TOKEN_ROLES
from georeason.backbones.loading import FAMILIES, model_config

_CHAT = (
    "{% for message in messages %}<|im_start|>{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GLM_TOKENS = {
    f"{kind}{part}_token": f"<|{place}{kind}|>"
    for kind in ("image", "video")
    for part, place in (("", ""), ("_start", "begin_of_"), ("_end", "end_of_"))
}
_GEMMA_ROLES = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
_GLM_MARKERS = ["<|begin_of_box|>", "<|end_of_box|>"]
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TILE = {"image_size": 32, "patch_size": 16}
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def piece_tokenizer(family: str, pieces: Sequence[str]) -> Any:
    """Spells text in the fewest `pieces`, and anything else in bytes."""
    kind, sentencepiece = FAMILIES[family], family == "llava"
    if family == "qwen3_5":  # transformers reads its files as byte-level BPE, whatever they hold
        letters = {letter: at for at, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
        tokenizer = hf.Qwen3_5Tokenizer(letters, [], eos_token="<|im_end|>")
        tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", *kind.media_tokens]})
        tokenizer.add_tokens(list(pieces))
        return tokenizer
    pieces = [*pieces, kind.system_message] if kind.system_message else pieces
    if sentencepiece:
        pieces = ["<s>", *(piece.replace(" ", "▁") for piece in (" ", *pieces))]
    vocabulary = list(dict.fromkeys(["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]))
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in vocabulary], unk_id=0, byte_fallback=True))
    decoding = [decoders.ByteFallback(), decoders.Fuse()]
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", vocabulary.index("<s>"))]
        )
        decoding = [decoders.Replace("▁", " "), *decoding, decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(decoding)
    roles = {"internvl": TOKEN_ROLES, "gemma3": _GEMMA_ROLES}.get(family, {})
    if family == "internvl":  # first, so that `<video>` is last
        backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<ref>", "</ref>"])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=["<|im_start|>", *kind.media_tokens, *(["<end_of_turn>"] if family == "gemma3" else [])],
        model_specific_special_tokens=roles,
        **({"bos_token": "<s>"} if sentencepiece else {}),
    )
    if family == "glm4v":
        tokenizer.add_tokens(["</answer>", *_GLM_MARKERS])
    return tokenizer


def random_model(
    family: str, pieces: Sequence[str] = (), text: dict[str, Any] | None = None, vision: dict[str, Any] | None = None
) -> tuple[Any, Any]:
    """A model and its processor. `text` and `vision` override fields of the two configs."""
    tokenizer = piece_tokenizer(family, pieces)
    ends = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if family == "glm4v":
        ends["eos_token_id"] = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("</answer>")]
    rows = len(tokenizer) - (family == "internvl")  # its last token is `<video>`
    text = _TEXT | {"vocab_size": rows} | ends | (text or {})
    text["head_dim"] = text["hidden_size"] // text["num_attention_heads"]
    builders = {
        "idefics3": _smolvlm,
        "internvl": _internvl,
        "llava": _llava,
        "llava_onevision": _llava,
        "gemma3": _gemma,
    }
    config, processor = builders.get(family, _mrope)(family, tokenizer, text, vision or {})
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    if family == "gemma3":  # its projector starts as zeros, and so blind
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return model, processor


def _mrope(family: str, tokenizer: Any, text: dict[str, Any], vision: dict[str, Any]) -> tuple[Any, Any]:
    tower: dict[str, Any] = {"depth": 2, "num_heads": 2}
    if family == "qwen2_vl":
        tower |= {"embed_dim": 32, "mlp_ratio": 1, "hidden_size": text["hidden_size"]}
    else:
        tower |= {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": text["hidden_size"]}
    kinds: dict[str, tuple[Any, Any, dict[str, Any]]] = {
        "qwen2_vl": (hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor, {}),
        "qwen2_5_vl": (hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, {"fullatt_block_indexes": [1]}),
        "qwen3_vl": (
            hf.Qwen3VLProcessor,
            hf.Qwen3VLVideoProcessor,
            {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
        ),
        "qwen3_5": (hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, {"num_position_embeddings": 64}),
        "glm4v": (hf.Glm4vProcessor, hf.Glm4vVideoProcessor, {}),
    }
    processor_class, video_class, tower_fields = kinds[family]
    glm = family == "glm4v"
    tokens, image_class = (_GLM_TOKENS, hf.Glm4vImageProcessor) if glm else (_QWEN_TOKENS, hf.Qwen2VLImageProcessor)
    pairs = text["head_dim"] // (4 if glm else 2)  # GLM rotates half of each head
    rope: dict[str, Any] = {"rope_type": "default", "mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    if family == "qwen3_5":
        heads, layers = text["num_attention_heads"], text["num_hidden_layers"]
        linear = {"linear_num_key_heads": heads // 2, "linear_num_value_heads": heads}
        linear |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), text["head_dim"])
        text = linear | {"full_attention_interval": min(4, layers)} | text
        rope["partial_rotary_factor"] = 1.0
    if glm:
        language = text | {"rope_scaling": rope, "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    else:
        language = {"text_config": text | {"rope_parameters": rope | {"rope_theta": 1e6}}}
    config = model_config(
        {"model_type": family, "vision_config": tower | tower_fields | vision, "tie_word_embeddings": False}
        | language
        | {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    )
    shape = config.vision_config
    images = image_class(
        patch_size=shape.patch_size, merge_size=shape.spatial_merge_size, temporal_patch_size=shape.temporal_patch_size
    )
    image = "<|begin_of_image|><|image|><|end_of_image|>" if glm else "<|vision_start|><|image_pad|><|vision_end|>"
    template = _CHAT.replace("IMAGE", image)
    return config, processor_class(images, tokenizer, video_class(), chat_template=template)


def _smolvlm(family: str, tokenizer: Any, text: dict[str, Any], vision: dict[str, Any]) -> tuple[Any, Any]:
    config = hf.Idefics3Config(
        text_config=text | {"model_type": "llama"},
        vision_config=_TOWER | {"image_size": 128, "patch_size": 16} | vision,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    template = _CHAT.replace("IMAGE", "<image>")
    return config, hf.Idefics3Processor(hf.Idefics3ImageProcessor(), tokenizer, chat_template=template)


def _gemma(family: str, tokenizer: Any, text: dict[str, Any], vision: dict[str, Any]) -> tuple[Any, Any]:
    # A window that is shorter than an image, so that it binds everywhere.
    sliding = {"sliding_window": 12, "sliding_window_pattern": min(6, text["num_hidden_layers"])}
    tower = _TOWER | {"image_size": 64, "patch_size": 16, "vision_use_head": False} | vision
    ids = {f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in _GEMMA_ROLES.items()}
    config = hf.Gemma3Config(
        text_config=sliding | {"query_pre_attn_scalar": text["head_dim"], "tie_word_embeddings": False} | text,
        vision_config=tower,
        mm_tokens_per_image=min(256, (tower["image_size"] // tower["patch_size"]) ** 2),
        tie_word_embeddings=False,
        initializer_range=text.get("initializer_range", 0.02),
        **ids,
    )
    images = hf.Gemma3ImageProcessor(size=dict.fromkeys(("height", "width"), tower["image_size"]))
    template = _CHAT.replace("IMAGE", "<start_of_image>").replace("<|im_end|>", "<end_of_turn>")
    return config, hf.Gemma3Processor(images, tokenizer, template, config.mm_tokens_per_image)


def _internvl(family: str, tokenizer: Any, text: dict[str, Any], vision: dict[str, Any]) -> tuple[Any, Any]:
    config = hf.InternVLConfig(
        text_config=text | {"model_type": "qwen2"},
        vision_config=_TOWER | _TILE | {"attention_bias": True} | vision,
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=1,
        tie_word_embeddings=False,
    )
    images = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32})
    template = _CHAT.replace("IMAGE", "<IMG_CONTEXT>")
    return config, hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 1, template)


def _llava(family: str, tokenizer: Any, text: dict[str, Any], vision: dict[str, Any]) -> tuple[Any, Any]:
    # LLaVA's own templates move the image in front of all text.
    first = "{% else %}{% for part in message.content if part.type == 'image' %}<image>{% endfor %}"
    template = _CHAT.replace("IMAGE", "").replace("{% else %}", first, 1)
    shared = {"image_token_index": tokenizer.convert_tokens_to_ids("<image>"), "tie_word_embeddings": False}
    if family == "llava":
        tower = _TOWER | {"model_type": "clip_vision_model", "image_size": 64, "patch_size": 16} | vision
        config = hf.LlavaConfig(text_config=text | {"model_type": "llama"}, vision_config=tower, **shared)
        images = hf.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
        template = template.replace("<|im_start|>", ">")  # its turns begin with plain text
        return config, hf.LlavaProcessor(images, tokenizer, 16, "default", template, num_additional_image_tokens=1)
    layouts = [[32 * rows, 32 * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]
    config = hf.LlavaOnevisionConfig(
        text_config=text | {"model_type": "qwen2"},
        vision_config=_TOWER | _TILE | {"model_type": "siglip_vision_model", "vision_use_head": False} | vision,
        image_grid_pinpoints=layouts,
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        **shared,
    )
    images = hf.LlavaOnevisionImageProcessor(size={"height": 32, "width": 32}, image_grid_pinpoints=layouts)
    return config, hf.LlavaOnevisionProcessor(images, tokenizer, hf.LlavaOnevisionVideoProcessor(), 4, "full", template)
