"""Tiny models in the forms and under the names in which people share the real ones.

The names are those of the publishers' own code, of ComfyUI's repackaged files and of llama.cpp.
"""

import json
import re
from collections import defaultdict

import gguf
import torch
from safetensors.torch import save_file

_STREAMS = {"ff": "img_mlp", "ff_context": "txt_mlp"}
# Several weights that get one name are joined, in the order of their places in `_JOINED`.
_JOINED = ("to_q", "add_q_proj", "to_k", "add_k_proj", "to_v", "add_v_proj", "proj_mlp")
FLUX = {
    r"time_text_embed.timestep_embedder": "time_in",
    r"time_text_embed.text_embedder": "vector_in",
    r"time_text_embed.guidance_embedder": "guidance_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"^context_embedder": "txt_in",
    r"^x_embedder": "img_in",
    r"^proj_out": "final_layer.linear",
    r"^norm_out.linear": "final_layer.adaLN_modulation.1",
    r"^single_transformer_blocks.(\d+).(attn.to_[qkv]|proj_mlp)": r"single_blocks.\1.linear1",
    r"^single_transformer_blocks.(\d+).attn.norm_": r"single_blocks.\1.norm.norm_",
    r"^single_transformer_blocks.(\d+).norm.linear": r"single_blocks.\1.modulation.lin",
    r"^single_transformer_blocks.(\d+).proj_out": r"single_blocks.\1.linear2",
    r"^transformer_blocks": "double_blocks",
    r"norm1.linear": "img_mod.lin",
    r"norm1_context.linear": "txt_mod.lin",
    r"attn.add_[qkv]_proj": "txt_attn.qkv",
    r"attn.to_add_out": "txt_attn.proj",
    r"attn.norm_added_": "txt_attn.norm.norm_",
    r"\.attn.to_[qkv]": ".img_attn.qkv",
    r"\.attn.to_out.0": ".img_attn.proj",
    r"\.attn.norm_": ".img_attn.norm.norm_",
    r"norm_q.weight": "query_norm.scale",
    r"norm_k.weight": "key_norm.scale",
    r"(ff|ff_context)\.net\.(\d)(\.proj)?": lambda found: f"{_STREAMS[found[1]]}.{found[2]}",
}
WAN = {
    r"condition_embedder.(time|text)_embedder.linear_(\d)": lambda found: (
        f"{found[1]}_embedding.{2 * int(found[2]) - 2}"
    ),
    r"condition_embedder.time_proj": "time_projection.1",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_([qkv])": r"\1",
    r"to_out.0": "o",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    r"norm2": "norm3",
}
Z_IMAGE = {
    r"all_(x_embedder|final_layer).2-1": r"\1",
    r"to_[qkv]": "qkv",
    r"to_out.0": "out",
    r"norm_([qk])": r"\1_norm",
}
DENOISERS = {"flux": FLUX, "qwen": {}, "wan": WAN, "zimage": Z_IMAGE}
COMFY_ENCODERS = {
    "T5EncoderModel": {},
    "UMT5EncoderModel": {},
    "Qwen3Model": {r"^": "model."},
    "Qwen2_5_VLForConditionalGeneration": {r"^model.visual": "visual", r"^model.language_model": "model"},
}
_T5_IN_GGUF = {
    r"^shared": "token_embd",
    r"^encoder.final_layer_norm": "enc.output_norm",
    r"^encoder.block": "enc.blk",
    r"layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    r"layer.0.SelfAttention.": "attn_",
    r"layer.0.layer_norm": "attn_norm",
    r"layer.1.layer_norm": "ffn_norm",
    r"layer.1.DenseReluDense.wi_0": "ffn_gate",
    r"layer.1.DenseReluDense.wi(_1)?": "ffn_up",
    r"layer.1.DenseReluDense.wo": "ffn_down",
}
_QWEN_IN_GGUF = {
    r"^model.language_model.": "",
    r"^embed_tokens": "token_embd",
    r"^norm": "output_norm",
    r"^lm_head": "output",
    r"^layers": "blk",
    r"self_attn.o_proj": "attn_output",
    r"self_attn.([qkv])_proj": r"attn_\1",
    r"self_attn.([qk])_norm": r"attn_\1_norm",
    r"mlp.(\w+)_proj": r"ffn_\1",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
}
GGUF_ENCODERS = {
    "T5EncoderModel": ("t5encoder", _T5_IN_GGUF),
    "UMT5EncoderModel": ("t5encoder", _T5_IN_GGUF),
    "Qwen3Model": ("qwen3", _QWEN_IN_GGUF),
    "Qwen2_5_VLForConditionalGeneration": ("qwen2vl", _QWEN_IN_GGUF),
}
GGUF_FORMS = ("Q8_0", "Q4_0")
FORMS = ("bf16", "fp8", "scaled", "scaled e5m2", "in the header", "marked", "int8", *GGUF_FORMS)


def original_name(name, renamings):
    for pattern, replacement in renamings.items():
        name = re.sub(pattern, replacement, name, count=1)
    return name


@torch.no_grad()
def write(model, file, form, renamings, prefix="", architecture="model", change=lambda tensors: None):
    """Returns the file's name. The model gets the weights that the file stands for."""
    groups = defaultdict(list)
    for name, weight in sorted(model.named_parameters(), key=_place_in_a_join):
        if "visual" not in name or form not in GGUF_FORMS:  # llama.cpp keeps a vision tower apart.
            groups[prefix + original_name(name, renamings)].append(weight)
    tensors, layers = {}, {}
    for name, weights in groups.items():
        stored, meant = _stored(name, _as_published(name, torch.cat(weights).cpu(), renamings), form, layers)
        parts = _as_published(name, meant, renamings).split(list(map(len, weights)))
        for weight, part in zip(weights, parts, strict=True):
            weight.copy_(part)
        tensors |= stored
    if form.startswith("scaled"):
        tensors[f"{prefix}scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    if "shared.weight" in tensors:
        tensors["spiece_model"] = torch.arange(9, dtype=torch.uint8)  # ComfyUI keeps a tokenizer there.
    change(tensors)
    if form in GGUF_FORMS:
        return _write_gguf(f"{file}.gguf", architecture, tensors, form)
    header = {"format_version": "1.0", "layers": {layer.removeprefix(prefix): item for layer, item in layers.items()}}
    save_file(tensors, f"{file}.safetensors", {"_quantization_metadata": json.dumps(header)} if layers else None)
    return f"{file}.safetensors"


def write_encoder(model, file, form):
    if form in GGUF_FORMS:
        architecture, renamings = GGUF_ENCODERS[type(model).__name__]
        return write(model, file, form, renamings, architecture=architecture)
    return write(model, file, form, COMFY_ENCODERS[type(model).__name__])


def _place_in_a_join(item):
    return next((index for index, part in enumerate(_JOINED) if part in item[0]), 0)


def _as_published(name, weight, renamings):
    """FLUX's last layer has the shift first, and diffusers the scale."""
    is_swapped = renamings is FLUX and "final_layer.adaLN_modulation" in name
    return weight.roll(len(weight) // 2, 0) if is_swapped else weight


def _stored(name, weight, form, layers):
    """The tensors for one weight, and the numbers that they stand for."""
    layer, is_matrix = name.removesuffix(".weight"), weight.ndim == 2 and name.endswith(".weight")
    if form in ("bf16", "fp8"):
        stored = weight.to(torch.bfloat16 if form == "bf16" else torch.float8_e4m3fn)
        return {name: stored}, stored.float()
    if form in GGUF_FORMS and is_matrix and weight.shape[1] % 32 == 0:
        blocks = gguf.quantize(weight.numpy(), kind := gguf.GGMLQuantizationType[form])
        return {name: torch.from_numpy(blocks)}, torch.from_numpy(gguf.dequantize(blocks, kind))
    if form in GGUF_FORMS or not is_matrix or re.search("shared|embed_tokens|relative_attention_bias", name):
        return {name: weight.clone()}, weight
    dtype = {"scaled e5m2": torch.float8_e5m2, "int8": torch.int8}.get(form, torch.float8_e4m3fn)
    scale = weight.abs().max() / (127 if form == "int8" else torch.finfo(dtype).max)
    codes = ((weight / scale).round() if form == "int8" else weight / scale).to(dtype)
    note = {"format": "int8_tensorwise" if form == "int8" else "float8_e4m3fn"}
    if form.startswith("scaled"):
        beside = {"scale_weight": scale, "scale_input": torch.tensor(1.0)}
    elif form == "in the header":
        beside, layers[layer] = {"weight_scale": scale, "input_scale": torch.tensor(0.5)}, note
    else:
        beside = {"weight_scale": scale, "comfy_quant": torch.tensor([*json.dumps(note).encode()], dtype=torch.uint8)}
    return {name: codes, **{f"{layer}.{key}": item for key, item in beside.items()}}, codes.float() * scale


def _write_gguf(file, architecture, tensors, form):
    writer = gguf.GGUFWriter(file, architecture)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[form] if tensor.dtype == torch.uint8 else None
        writer.add_tensor(name, tensor.numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
