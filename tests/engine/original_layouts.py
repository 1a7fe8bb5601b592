"""A flow denoiser's tensors under the names of its makers' code. Written apart from diffusers' converters."""

import re

import torch


def _embedders(time):
    return {
        rf"^{time}\.timestep_embedder": "time_in",
        rf"^{time}\.guidance_embedder": "guidance_in",
        rf"^{time}\.text_embedder": "vector_in",
        "linear_1": "in_layer",
        "linear_2": "out_layer",
        "^x_embedder": "img_in",
        "^context_embedder": "txt_in",
    }


LAST = {"^proj_out": "final_layer.linear", r"^norm_out\.linear": "final_layer.adaLN_modulation.1"}
FLUX = LAST | {
    "^single_transformer_blocks": "single_blocks",
    "^transformer_blocks": "double_blocks",
    r"^(single.*)attn\.(to_[qkv]|to_qkv_mlp_proj)\.|^(single.*)proj_mlp\.": r"\1\3linear1.",
    r"^(single.*)(attn\.to_out|proj_out)": r"\1linear2",
    r"^(single.*)norm\.linear": r"\1modulation.lin",
    r"^(single.*)attn\.norm_q\.weight": r"\1norm.query_norm.scale",
    r"^(single.*)attn\.norm_k\.weight": r"\1norm.key_norm.scale",
    r"\.attn\.to_[qkv]\.": ".img_attn.qkv.",
    r"\.attn\.add_[qkv]_proj": ".txt_attn.qkv",
    r"\.attn\.to_out\.0": ".img_attn.proj",
    r"\.attn\.to_add_out": ".txt_attn.proj",
    r"\.attn\.norm_q\.weight": ".img_attn.norm.query_norm.scale",
    r"\.attn\.norm_k\.weight": ".img_attn.norm.key_norm.scale",
    r"\.attn\.norm_added_q\.weight": ".txt_attn.norm.query_norm.scale",
    r"\.attn\.norm_added_k\.weight": ".txt_attn.norm.key_norm.scale",
    r"norm1\.linear": "img_mod.lin",
    r"norm1_context\.linear": "txt_mod.lin",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"net\.0\.proj|linear_in": "0",
    r"net\.2|linear_out": "2",
}
NAMES = {
    "sd3": LAST
    | {
        r"^pos_embed\.pos_embed": "pos_embed",
        r"^pos_embed\.proj": "x_embedder.proj",
        r"^time_text_embed\.timestep_embedder": "t_embedder",
        r"^time_text_embed\.text_embedder": "y_embedder",
        "linear_1": "mlp.0",
        "linear_2": "mlp.2",
        r"^transformer_blocks(\.\d+)(?=.*(add|context))": r"joint_blocks\1.context_block",
        r"^transformer_blocks(\.\d+)": r"joint_blocks\1.x_block",
        r"to_[qkv]\b|add_[qkv]_proj": "qkv",
        r"to_out\.0|to_add_out": "proj",
        r"norm_(added_)?([qk])\b": r"ln_\2",
        r"norm1(_context)?\.linear": "adaLN_modulation.1",
        r"ff(_context)?\.net\.0\.proj": "mlp.fc1",
        r"ff(_context)?\.net\.2": "mlp.fc2",
    },
    "flux1": _embedders("time_text_embed") | FLUX,
    "flux2-klein": _embedders("time_guidance_embed") | FLUX | {r"(stream_modulation\w*)\.linear": r"\1.lin"},
    "qwen-image": {},
    "z-image": {
        r"^all_(\w+)\.2-1": r"\1",
        r"to_[qkv]\b": "qkv",
        r"to_out\.0": "out",
        r"norm_([qk])\b": r"\1_norm",
    },
    "krea2": {
        "^img_in": "first",
        r"^time_embed\.linear_1": "tmlp.0",
        r"^time_embed\.linear_2": "tmlp.2",
        "^time_mod_proj": "tproj.1",
        r"^txt_in\.norm\.weight": "txtmlp.0.scale",
        r"^txt_in\.linear_1": "txtmlp.1",
        r"^txt_in\.linear_2": "txtmlp.3",
        "^text_fusion": "txtfusion",
        "^transformer_blocks": "blocks",
        r"^final_layer\.scale_shift_table": "last.modulation.lin",
        r"^final_layer\.norm\.weight": "last.norm.scale",
        "^final_layer": "last",
        "scale_shift_table": "mod.lin",
        r"to_([qkv])\b": r"w\1",
        r"to_out\.0": "wo",
        "to_gate": "gate",
        r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
        r"norm1\.weight": "prenorm.scale",
        r"norm2\.weight": "postnorm.scale",
        r"\.ff\.": ".mlp.",
    },
}
FUSED_IN_ORDER = ("to_q", "add_q_proj", "to_k", "add_k_proj", "to_v", "add_v_proj", "proj_mlp")


def original(family, tensors):
    pieces = {}
    for name in sorted(tensors, key=lambda name: [f".{each}." in name for each in reversed(FUSED_IN_ORDER)]):
        key, tensor = name, tensors[name]
        for pattern, replacement in NAMES[family].items():
            key = re.sub(pattern, replacement, key)
        # Where a layer is only modulated and not gated, the makers put the shift first and diffusers the scale.
        ungated = "norm1_context" in name and re.sub(r"norm1_context.*", "attn.to_add_out.weight", name) not in tensors
        if key != name and (name.startswith("norm_out.") or ungated):
            tensor = tensor.roll(len(tensor) // 2, 0)
        pieces.setdefault(key, []).append(tensor.flatten() if key.endswith(".mod.lin") else tensor)
    return {key: torch.cat(each) for key, each in pieces.items()}
