"""Real processor and model classes, on a tokenizer of bytes and with a few random weights."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import chat_models as cm
import pytest
import torch
import transformers as hf
from helpers import is_before
from tokenizers import AddedToken

import mediakit as mk
from mediakit.testing.models import tiny_smolvlm

TEMPLATES = (trl := find_spec("trl")) and Path(trl.origin).parent / "chat_templates"  # The GPU tests do without
QWEN = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN += ["<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<|object_ref_end|>"]
# Large weights, so that a wrong position or a neighbour shows in the logits.
TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "vocab_size": 320, "initializer_range": 0.2, "pad_token_id": 258}
TEXT |= {"bos_token_id": 256, "eos_token_id": 257}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def published(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def chatml(image, video):
    """For the models whose templates the trl wheel lacks."""
    parts = f"{{{{ p.text if p.type == 'text' else {image!r} if p.type == 'image' else {video!r} }}}}"
    return cm.CHATML.replace("{{ m.content }}", "{% for p in m.content %}" + parts + "{% endfor %}")


def tokenizer(special=(), ordinary=(), bos=False, **named):
    backend = mk.byte_tokenizer().backend_tokenizer
    backend.add_special_tokens([*special, *named.values()])
    backend.add_tokens([AddedToken(text, normalized=False) for text in ordinary])
    names = {"bos_token": "<bos>" if bos else None, "eos_token": "<eos>", "pad_token": "<pad>"}
    backend.post_processor = None
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **names)


def with_published_template(name):
    """A bare tokenizer. Each tag that the template spells out is a token, as in its model's vocabulary."""
    source = published(name)
    pattern = r"<[|｜][^\s<>|｜{}]*[|｜]?>|<[a-z_]+\|>|<\|\"\|>|</?s>|<(?:start|end)_of_[a-z]+>|\[/?[A-Z_]{4,}\]"
    ordinary = {tag for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>") if tag in source}
    special = set(re.findall(pattern, source)) | {tag for tag in ("<SPECIAL_11>", "</assistant>") if tag in source}
    made = tokenizer(sorted(special), sorted(ordinary), bos=True)
    made.chat_template = source
    return made


def qwen(kind, template, processor, videos, patch, vision, text=None):
    words = tokenizer(QWEN, ["<think>", "</think>"])
    sizes = {"patch_size": patch, "size": {"shortest_edge": 4 * (2 * patch) ** 2, "longest_edge": 10**6}}
    made = processor(hf.Qwen2VLImageProcessor(**sizes), words, videos(**sizes), chat_template=published(template))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{name}_token_id": words.convert_tokens_to_ids(f"<|{token}|>") for name, token in names.items()}
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 32} | vision
    text = TEXT | {"rope_parameters": rope} | (text or {})
    return made, hf.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **ids)


def qwen2_vl():
    return qwen("qwen2_vl", "qwen2_5_vl", hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor, 14, {"embed_dim": 32})


def qwen2_5_vl():
    vision = {"intermediate_size": 64, "out_hidden_size": 32, "fullatt_block_indexes": [0]}
    return qwen("qwen2_5_vl", "qwen2_5_vl", hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, 14, vision)


QWEN3 = {"intermediate_size": 64, "out_hidden_size": 32, "num_position_embeddings": 16}


def qwen3_vl():
    vision = QWEN3 | {"deepstack_visual_indexes": [0]}
    return qwen("qwen3_vl", "qwen3_vl", hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, 16, vision, {"head_dim": 16})


def qwen3_5():
    text = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
    text |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    return qwen("qwen3_5", "qwen3_5_think", hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, 16, QWEN3, text)


def internvl():
    names = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
    words = tokenizer(QWEN[:2], **{f"{name}_token": text for name, text in names.items()})
    size = {"height": 32, "width": 32}
    eyes = hf.GotOcr2ImageProcessor(size=size, max_patches=4), words, hf.InternVLVideoProcessor(size=size)
    made = hf.InternVLProcessor(*eyes, image_seq_length=4, chat_template=chatml("<IMG_CONTEXT>\n", "<video>\n"))
    vision, text = TOWER | {"image_size": 32, "patch_size": 8}, TEXT | {"model_type": "qwen2"}
    return made, hf.InternVLConfig(
        vision_config=vision, text_config=text, image_token_id=made.image_token_id, image_seq_length=4
    )


def gemma3():
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = tokenizer(["<start_of_turn>", "<end_of_turn>"], bos=True, **names)
    eyes = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    made = hf.Gemma3Processor(eyes, words, chat_template=published("gemma3"), image_seq_length=4)
    text = TEXT | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
    ids = {f"{name}_index": words.convert_tokens_to_ids(token) for name, token in names.items()}
    vision = TOWER | {"image_size": 32, "patch_size": 8}
    return made, hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, **ids)


def gemma4():
    names = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
    names |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    special = ["<|turn>", "<turn|>", "<|channel>", "<channel|>"]
    words = tokenizer(special, bos=True, **{f"{name}_token": text for name, text in names.items()})
    sizes = {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}
    senses = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessor(**sizes), words, hf.Gemma4VideoProcessor(**sizes)
    made = hf.Gemma4Processor(*senses, chat_template=published("gemma4"))
    text = TEXT | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
    text |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
    vision = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 2}
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    ids = {f"{name}_token_id": getattr(made, f"{name}_token_id") for name in ("image", "video", "audio")}
    text["use_bidirectional_attention"], vision["position_embedding_size"] = "vision", 256
    return made, hf.Gemma4Config(text_config=text, vision_config=vision, audio_config=audio, **ids)


def llava_onevision():
    words, size, grids = tokenizer([*QWEN[:2], "<image>"]), {"height": 32, "width": 32}, [[32, 32], [32, 64], [64, 64]]
    made = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=grids),
        words,
        hf.LlavaOnevisionVideoProcessor(size=size),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=chatml("<image>", "<video>"),
    )
    return made, hf.LlavaOnevisionConfig(
        vision_config=TOWER | {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 8},
        text_config=TEXT | {"model_type": "qwen2"},
        image_token_index=made.image_token_id,
        video_token_index=made.video_token_id,
        image_grid_pinpoints=grids,
    )


def qwen2_audio():
    words = tokenizer([*QWEN[:2], "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"])
    made = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=16, chunk_length=3), words)
    audio = {"num_mel_bins": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    return made, hf.Qwen2AudioConfig(
        audio_config=audio | {"d_model": 32, "max_source_positions": 150},
        text_config=TEXT | {"model_type": "qwen2"},
        audio_token_index=made.audio_token_id,
    )


def smolvlm():
    model, made = tiny_smolvlm(cm.smolvlm())
    model.config.text_config.initializer_range = 0.2
    return made, model.config


MODELS = {
    "SmolVLM2": smolvlm,
    "Qwen2-VL": qwen2_vl,
    "Qwen2.5-VL": qwen2_5_vl,
    "Qwen3-VL": qwen3_vl,
    "Qwen3.5": qwen3_5,
    "InternVL": internvl,
    "Gemma 3": gemma3,
    "Gemma 4": gemma4,
    "LLaVA-OneVision": llava_onevision,
    "Qwen2-Audio": qwen2_audio,
}


@cache
def parts_of(name):
    if name == "Gemma 4" and is_before(hf, "5.19"):
        pytest.skip("this transformers has no Gemma 4, or cannot batch its videos of different lengths")
    return MODELS[name]()


def processor(name):
    return parts_of(name)[0]


def new_model(name):
    if name == "Gemma 3" and is_before(torch, "2.6"):
        pytest.skip("transformers runs Gemma 3 only with torch 2.6 or newer")
    if name == "Qwen2.5-VL" and is_before(hf, "5.6"):
        pytest.skip("this transformers' Qwen2.5-VL fails on its own processor's images and videos together")
    # On a CPU, the default attention of torch 2.4 gives NaN for a packed row of more than 512 tokens.
    options = {"attn_implementation": "eager"} if is_before(torch, "2.5") else {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        made = hf.AutoModelForMultimodalLM.from_config(parts_of(name)[1], **options).eval()
        for weight in made.parameters():  # some projections start at zero, which would hide the pictures
            if weight.ndim > 1 and not weight.any():
                torch.nn.init.normal_(weight, std=0.2)
    return made


model = cache(new_model)
