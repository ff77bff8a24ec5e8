"""Checkpoint folders with each family's published config, tokenizer, template and processor, and tiny random weights.

Only widths and depths are changed. Where a published file is not at hand, the builder says what stands in for it.
"""

import json
import shutil
import string
from functools import cache
from importlib import resources

import torch
import transformers as hf
from safetensors.torch import save_file
from support import PAIR, SHARED
from tokenizers import AddedToken

from georeason.data.answers import write_box
from georeason.engine import Tree, hidden_states
from georeason.engine.policy import Policy
from georeason.pipeline.checks import COLOUR_QUESTION, PROBES, probe

FILES = SHARED / "model-files"
TEXT = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.2}
TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1}
SECTIONS = [4, 6, 6]  # the published proportions, in a head of 32
TOWER = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.2}
VIT = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
# Templates that render as the published ones do. LLaVA's put a turn's image before all of its text.
_TURNS = "{% for m in messages %}OPEN{% for p in m.content if p.type == 'image' %}IMAGE{% endfor %}"
_TURNS += "{% for p in m.content if p.type == 'text' %}TEXT{% endfor %}CLOSE{% endfor %}"


def read(name):
    return json.loads((FILES / name).read_text())


def copy(folder, *sources):
    for source in sources:
        shutil.copytree(FILES / source, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        folder.chmod(0o755)


def write_model(folder, described, config=None):
    """`described` becomes config.json as it is. The weights are those of `config`, or else of what it describes."""
    torch.manual_seed(0)
    config = config or hf.AutoConfig.for_model(**json.loads(json.dumps(described)))
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma's starts as zeros
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder / "weights")
    (folder / "weights" / "model.safetensors").rename(folder / "model.safetensors")
    shutil.rmtree(folder / "weights")
    (folder / "config.json").write_text(json.dumps(described))


@cache
def qwen_bpe():
    merges = (FILES / "qwen-bpe" / "merges.txt").read_text(encoding="utf-8").splitlines()
    return read("qwen-bpe/vocab.json"), [tuple(line.split(" ")) for line in merges if not line.startswith("#version")]


def bpe_tokenizer(added, size=None, **options):
    """Qwen's vocabulary, or its first `size` tokens, and then these: each a text and whether it is special."""
    vocabulary, merges = qwen_bpe()
    if size:
        vocabulary = {token: at for token, at in vocabulary.items() if at < size}
        merges = [pair for pair in merges if "".join(pair) in vocabulary]
    tokens = {
        len(vocabulary) + n: AddedToken(text, special=special, normalized=False)
        for n, (text, special) in enumerate(added)
    }
    return hf.Qwen2Tokenizer(vocabulary, merges, added_tokens_decoder=tokens, **options)


def added_tokens(source):
    listed = read(f"{source}/tokenizer_config.json")["added_tokens_decoder"].values()
    return [(token["content"], token["special"]) for token in listed]


def llava_template(turn, image, text, close, reply):
    body = _TURNS.replace("OPEN", turn).replace("IMAGE", image).replace("TEXT", text).replace("CLOSE", close)
    return body + "{% if add_generation_prompt %}" + reply + "{% endif %}"


def qwen2_vl(folder, **changes):
    copy(folder, "qwen-bpe", "qwen2-vl-2b")
    described = read("qwen2-vl-2b/config.json") | TEXT
    del described["quantization_config"]
    described["rope_scaling"]["mrope_section"] = SECTIONS
    described["vision_config"] |= {"depth": 2, "num_heads": 2, "embed_dim": 32, "hidden_size": 32, "mlp_ratio": 1}
    write_model(folder, described | changes)


def qwen2_5_vl(folder):
    """Qwen2-VL's files stand in: the template is the same, and the config is flat with the same ids."""
    tower = QWEN_TOWER | {"in_chans": 3, "spatial_patch_size": 14, "window_size": 112, "fullatt_block_indexes": [1]}
    names = {"model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"]}
    qwen2_vl(folder, **names, vision_config=tower | {"tokens_per_second": 2})
    for path in (folder / "preprocessor_config.json", folder / "tokenizer_config.json"):
        path.write_text(path.read_text().replace("Qwen2VLProcessor", "Qwen2_5_VLProcessor"))


def qwen3_vl(folder):
    copy(folder, "qwen-bpe", "qwen3-vl-4b")
    described = read("qwen3-vl-4b/config.json")
    described["text_config"] |= TEXT
    described["vision_config"] |= QWEN_TOWER | {"deepstack_visual_indexes": [0]}
    write_model(folder, described)


def glm4v(folder):
    """Qwen's merges stand in for GLM's, cut to the same count so that every added token has its published id."""
    source, sections = "glm-4.1v-9b-thinking", [count // 2 for count in SECTIONS]
    copy(folder, source)
    bpe_tokenizer(added_tokens(source), 151329).backend_tokenizer.save(str(folder / "tokenizer.json"))
    described = read(f"{source}/config.json") | TEXT
    described["rope_scaling"]["mrope_section"] = sections
    described["vision_config"] |= QWEN_TOWER
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": sections}
    nested = hf.Glm4vConfig(text_config=TEXT | {"rope_parameters": rope}, vision_config=described["vision_config"])
    write_model(folder, described, nested)


def _internvl_config(language, rows, image_token):
    text = TEXT | {"model_type": language, "vocab_size": rows, "eos_token_id": 151645, "head_dim": 32}
    tower = VIT | {"attention_bias": True}
    return hf.InternVLConfig(
        text_config=text, vision_config=tower, image_token_id=image_token, tie_word_embeddings=False
    )


def internvl2_5(folder):
    """InternVL 3's tokenizer stands in. The config is written here, with the published 151,674 rows."""
    copy(folder, "qwen-bpe", "internvl3")
    torch.manual_seed(0)
    write_authors_internvl(
        hf.AutoModelForImageTextToText.from_config(_internvl_config("qwen2", 151674, 151667)), folder
    )


def internvl3_5(folder):
    """Qwen3's tokenizer with InternVL 3's tokens stands in. The config and template are written here."""
    roles = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    added = [*added_tokens("qwen3-vl-4b"), *added_tokens("internvl3")[-9:], ("<video>", True)]
    tokenizer = bpe_tokenizer(added, eos_token="<|im_end|>", extra_special_tokens=roles | {"video_token": "<video>"})
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% for p in m.content %}"
        "{{ p.text or '<IMG_CONTEXT>\\n' * (p.type == 'image') }}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' }}"
    )
    images = hf.GotOcr2ImageProcessor(size={"height": 56, "width": 56})
    hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 4, template).save_pretrained(folder)
    write_model(folder, _internvl_config("qwen3", 151936, tokenizer.context_image_token_id).to_dict())


def llava(folder):
    """Its files have no open licence. Llama's tokenizer class, set as published, gets a vocabulary of letters."""
    letters = ["▁", *string.ascii_letters, *string.digits, *string.punctuation, "▁A"]
    vocabulary = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    tokenizer = hf.LlamaTokenizer({token: at for at, token in enumerate(vocabulary)}, [("▁", "A")], add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    turn = "{{ '' if m.role == 'system' else m.role | upper + ': ' }}"
    template = llava_template(turn, "{{ '<image>\\n' }}", "{{ p.text }} ", "", "ASSISTANT:")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    hf.LlavaProcessor(images, tokenizer, 14, "default", template, num_additional_image_tokens=1).save_pretrained(folder)
    text = TEXT | {"model_type": "llama", "vocab_size": len(tokenizer) + 62}
    described = {"model_type": "llava", "text_config": text, "vision_config": VIT | {"model_type": "clip_vision_model"}}
    write_model(folder, described | {"image_token_index": len(vocabulary), "tie_word_embeddings": False})


def llava_onevision(folder):
    """Qwen2's tokenizer is its own. The two media tokens, the config and the template are written here."""
    added = [*added_tokens("qwen2-vl-2b")[:3], ("<image>", True), ("<video>", True)]
    tokenizer, layouts = bpe_tokenizer(added, eos_token="<|im_end|>"), [[56, 56], [56, 112], [112, 56]]
    opening, reply = "<|im_start|>{{ m.role }} ", "{{ '<|im_start|>assistant\\n' }}"
    template = llava_template(opening, "<image>", "{{ '\\n' + p.text }}", "<|im_end|>", reply)
    images = hf.LlavaOnevisionImageProcessor(size={"height": 56, "width": 56}, image_grid_pinpoints=layouts)
    videos = hf.LlavaOnevisionVideoProcessor()
    hf.LlavaOnevisionProcessor(images, tokenizer, videos, 16, "full", template).save_pretrained(folder)
    described = {"model_type": "llava_onevision", "image_grid_pinpoints": layouts, "tie_word_embeddings": False}
    described["text_config"] = TEXT | {"model_type": "qwen2", "vocab_size": 152128}
    described["vision_config"] = VIT | {"model_type": "siglip_vision_model", "vision_use_head": False}
    write_model(folder, described | {"image_token_index": 151646, "video_token_index": 151647})


def trls_template(name):
    """TRL ships copies of the makers' own."""
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def qwen3_5(folder):
    """The template is the published one of the small sizes. Qwen3-VL's tokenizer and processor stand in.

    The config is written here, with the published pattern of layers, and a quarter of each head rotating.
    """
    copy(folder, "qwen-bpe", "qwen3-vl-4b")
    bpe_tokenizer(added_tokens("qwen3-vl-4b")).backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.json").unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(trls_template("qwen3_5_nothink"))
    rope = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25, "rope_theta": 1e7}
    text = TEXT | {"num_hidden_layers": 4, "full_attention_interval": 4, "head_dim": 32, "vocab_size": 151936}
    text |= {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    text |= {"rope_parameters": rope | {"rope_type": "default"}, "eos_token_id": 151643, "tie_word_embeddings": True}
    described = {name: value for name, value in read("qwen3-vl-4b/config.json").items() if name.endswith("token_id")}
    described |= {"model_type": "qwen3_5", "tie_word_embeddings": True, "text_config": text}
    write_model(folder, described | {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": []}})


def gemma3(folder):
    """The template is the published one. Its other files are gated, so Gemma's tokenizer class gets letters.

    As published, runs of line breaks are single tokens, and the config names few fields.
    """
    breaks = [("\n", "\n"), ("\n\n", "\n"), ("\n\n", "\n\n")]
    letters = ["▁", "\n", *map("".join, breaks), *string.ascii_letters, *string.digits, *string.punctuation]
    vocabulary = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = hf.GemmaTokenizer(
        {token: at for at, token in enumerate(vocabulary)}, breaks, add_bos_token=True, extra_special_tokens=roles
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<start_of_turn>", "<end_of_turn>"]})
    images = hf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    hf.Gemma3Processor(images, tokenizer, trls_template("gemma3"), 4).save_pretrained(folder)
    text = TEXT | {"model_type": "gemma3_text", "num_hidden_layers": 6, "vocab_size": len(tokenizer) + 63}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 64, "head_dim": 32}
    described = {f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in roles.items()}
    described |= {"model_type": "gemma3", "mm_tokens_per_image": 4, "text_config": text}
    described["eos_token_id"] = tokenizer.convert_tokens_to_ids(["<eos>", "<end_of_turn>"])
    write_model(
        folder, described | {"vision_config": VIT | {"model_type": "siglip_vision_model", "vision_use_head": False}}
    )


BUILDERS = [qwen2_vl, qwen2_5_vl, qwen3_vl, qwen3_5, gemma3, glm4v, internvl2_5, internvl3_5, llava, llava_onevision]


def train_on_probes(backbone):
    """Train the layers to name and point at `make check`'s three squares, in the backbone's frame.

    A narrow model cannot single out one of 152,000 random rows, so the head's rows shrink, but for those of answers.
    """
    policy, nodes = Policy(backbone, 4, ""), []
    for colour, view in zip(PROBES, backbone.see([probe(colour) for colour in PROBES]), strict=True):
        [square] = policy.in_frame([{"role": "subject", "box": PROBES[colour]}], view)
        box = write_box(square["box"], backbone.frame.number_format)
        root, request = Tree(policy.prefix, view).root, backbone.pointing_request.format(f"the {colour} square")
        for question, reply in {COLOUR_QUESTION: colour, request: box}.items():
            nodes += (
                root.extend(policy.question(question)).leaf.extend(backbone.ended(backbone.encode_reply(reply))).nodes
            )
    tokens = [node.tree.tokens[node.at] for node in nodes]
    rows = sorted({*range(256), *tokens, *policy.answer_tokens(PAIR, "look"), *backbone.encode_reply("0123456789")})
    head, decoder = backbone.head.weight[rows].clone(), backbone.model.get_decoder()
    backbone.head.weight.mul_(0.05)[rows] = head
    decoder.norm.weight.fill_(4)  # so that a logit can stand out
    optimizer = torch.optim.Adam(decoder.layers.requires_grad_().parameters(), 5e-3)
    for _ in range(600):
        logits = hidden_states(backbone, [node.parent for node in nodes]) @ head.T
        losses = torch.nn.functional.cross_entropy(
            logits, torch.tensor(list(map(rows.index, tokens))), reduction="none"
        )
        if losses.max() < 0.2:
            break
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    backbone.model.requires_grad_(False)


def write_authors_internvl(native, folder):
    """The config and weights of InternVL 2.5's published checkpoints, with their names written out one by one."""
    model, weights = native.model, {"language_model.lm_head.weight": native.lm_head.weight}
    tower, embeddings = model.vision_tower, model.vision_tower.embeddings
    modules = {"language_model.model": model.language_model}
    modules |= {
        f"mlp1.{n}": getattr(model.multi_modal_projector, name)
        for n, name in ((0, "layer_norm"), (1, "linear_1"), (3, "linear_2"))
    }
    modules["vision_model.embeddings.patch_embedding"] = embeddings.patch_embeddings.projection
    weights["vision_model.embeddings.class_embedding"] = embeddings.cls_token
    weights["vision_model.embeddings.position_embedding"] = embeddings.position_embeddings
    for number, layer in enumerate(tower.encoder.layer):
        at, attention = f"vision_model.encoder.layers.{number}", layer.attention
        modules |= {f"{at}.norm1": layer.layernorm_before, f"{at}.norm2": layer.layernorm_after}
        modules |= {f"{at}.mlp": layer.mlp, f"{at}.attn.proj": attention.projection_layer}
        weights |= {f"{at}.ls1": layer.lambda_1, f"{at}.ls2": layer.lambda_2}
        for kind in ("weight", "bias"):
            parts = attention.q_proj, attention.k_proj, attention.v_proj
            weights[f"{at}.attn.qkv.{kind}"] = torch.cat([getattr(part, kind) for part in parts])
    weights |= {f"{at}.{name}": w for at, module in modules.items() for name, w in module.state_dict().items()}
    save_file({name: weight.data.contiguous() for name, weight in weights.items()}, folder / "model.safetensors")
    vision = {"model_type": "intern_vit_6b", "qkv_bias": True, "qk_normalization": False, "norm_type": "layer_norm"}
    vision |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-6,
    }
    vision |= {name: getattr(tower.config, name)[0] for name in ("image_size", "patch_size")}
    config = {"model_type": "internvl_chat", "downsample_ratio": 0.5, "select_layer": -1, "vision_config": vision}
    config |= {"llm_config": native.config.text_config.to_dict(), "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
