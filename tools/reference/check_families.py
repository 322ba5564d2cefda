#!/usr/bin/env python3
"""Compares losses, adapters' gradients and greedy tokens with transformers' on a small random checkpoint of each family
and variant, also converted and merged, and generation on four ranks with generation on one."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from common import (
    Floe,
    Row,
    Verdict,
    greedy_tokens,
    load_model,
    loss_tensor,
    mean_loss,
    parser_for,
    random_model,
    random_rows,
    write_rows,
)
from safetensors.torch import load_file

NEW_TOKENS = 24
LINEAR = {"rope_type": "linear", "rope_theta": 20000.0, "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 16}
MINISTRAL = YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3, "truncate": False}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 20 for pair in range(12)],
    "long_factor": [1.0 + pair for pair in range(12)],
}
ALTERNATING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 = ALTERNATING | {"head_dim": 32, "global_head_dim": 64, "vocab_size_per_layer_input": 300}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 32}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 128}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_experts": 6}
DELTA = {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
VARIANTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "llama linear": {"rope_parameters": LINEAR},
    "llama linear, spelled as in transformers 4": {"rope_parameters": LINEAR},
    "llama llama3": {"rope_parameters": LLAMA3},
    "llama llama3, spelled as in transformers 4": {"rope_parameters": LLAMA3},
    "llama tied, biased, wide heads": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 64,
    },
    "llama sharded fp16": {"dtype": torch.float16},
    "llama sharded bf16": {"dtype": torch.bfloat16},
    "mistral": {},
    "mistral without a window": {"sliding_window": None, "head_dim": 64},
    "qwen2": {},
    "qwen2 tied": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3 with late windows": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2},
    "qwen3 yarn": {"rope_parameters": YARN, "max_position_embeddings": 64},
    "mistral with long rows": {"sliding_window": 12},
    "ministral3": {"rope_parameters": MINISTRAL, "head_dim": 32, "max_position_embeddings": 64},
    "smollm3": {"use_sliding_window": True, "sliding_window": 12},
    "granite": {
        "embedding_multiplier": 3,
        "logits_scaling": 2,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
    },
    "olmo2": {},
    "olmo3": {"sliding_window": 12, "rope_scaling": YARN, "max_position_embeddings": 64},
    "phi3 with heads of 96": {"hidden_size": 384, "sliding_window": 20},
    "phi3 longrope": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 44},
    "gemma2": {"sliding_window": 12, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": ALTERNATING | {"query_pre_attn_scalar": 100},
    "gemma3": {"text_config": ALTERNATING, "vision_config": VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4_text with heads of 256 and 512": ALTERNATING
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_text with shared keys": GEMMA4 | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 1},
    "gemma4 as E2B": {
        "text_config": GEMMA4
        | {"hidden_size_per_layer_input": 24, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        "vision_config": VISION | {"num_key_value_heads": 1},
    },
    "mistral3": {"text_config": {"model_type": "mistral"}, "vision_config": VISION, "tie_word_embeddings": False},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_moe not renormalised": EXPERTS,
    "mixtral": {"num_local_experts": 4, "sliding_window": 20},
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 12, "swiglu_limit": 1.5},
    "gemma4_text with experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64},
    "qwen3_5_text": DELTA | {"linear_num_value_heads": 6},
    "qwen3_5_moe": {"text_config": DELTA | EXPERTS | {"linear_num_value_heads": 8}, "vision_config": QWEN_VISION},
    "opt": {},
    "opt with heads of 80": {"hidden_size": 320, "word_embed_proj_dim": 320},
    "t5": {"relative_attention_max_distance": 24},
    "t5 as Flan": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}


def spell_as_version_4(path: Path) -> None:
    config = json.loads(path.read_text(encoding="utf-8"))
    rope = config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    if rope["rope_type"] == "linear":
        rope["type"] = rope.pop("rope_type")
    path.write_text(json.dumps(config), encoding="utf-8")


def check_adapter(floe: Floe, verdict: Verdict, folder: Path, rows: list[Row]) -> None:
    """A few steps make an adapter for PEFT to load. After one more, Adam's first moment is a tenth of the gradient."""
    start, end, merged = (folder.with_name(f"{folder.name}, {part}") for part in ("start", "end", "merged"))
    base = ["--model", folder, "--quant", "none"]
    training = ["train", *base, "--device", "cpu", "--data", folder / "rows.jsonl", "--max-grad-norm", 0]
    floe.run(*training, "--max-steps", 2, "--learning-rate", 0.01, "--output", start)
    floe.run(*training, "--init-adapter", start, "--max-steps", 1, "--save-steps", 1, "--output", end)
    adapted = peft.PeftModel.from_pretrained(load_model(folder), start, is_trainable=True).eval()
    with torch.enable_grad():
        loss = loss_tensor(adapted, rows)
        torch.autograd.backward(loss)
    expected = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): parameter.grad
        for name, parameter in adapted.named_parameters()
        if parameter.requires_grad
    }
    got = load_file(end / "checkpoint-1/momentum.safetensors")
    miss = max(float((10 * got[name] - wanted).norm() / wanted.norm()) for name, wanted in expected.items())
    verdict.check(miss < 2e-4 and got.keys() == expected.keys(), f"{folder.name}: each gradient within {miss:.0e}")
    floe.run("merge", *base, "--init-adapter", start, "--dtype", "fp32", "--output", merged)
    verdict.close(f"{folder.name}: merged", mean_loss(load_model(merged), rows), float(loss.detach()))


def check_nf4(floe: Floe, verdict: Verdict, folder: Path, rows: list[Row]) -> None:
    converted = folder.with_name(f"{folder.name}, converted")
    floe.run("convert", "--model", folder, "--quant", "nf4", "--output", converted)
    if any(".experts." in name for name in load_file(converted / "model.safetensors")):  # only Floe reads those
        floe.run("convert", "--model", converted, "--quant", "none", "--dtype", "fp32", "--output", converted / "plain")
        converted /= "plain"
    loss = floe.evaluate("--model", folder, "--quant", "nf4", "--data", folder / "rows.jsonl")["loss"]
    verdict.close(f"{folder.name}: NF4", loss, mean_loss(load_model(converted), rows))


def check_variant(floe: Floe, verdict: Verdict, folder: Path, name: str) -> None:
    # The same weights alone as among the others. With a few seeds, a value falls on gpt-oss's clamp, and rounding
    # decides whether it has a gradient.
    torch.manual_seed(0)
    random_model(name.split()[0], **VARIANTS[name]).save_pretrained(
        folder, max_shard_size="300KB" if "sharded" in name else "1GB"
    )
    if "transformers 4" in name:
        spell_as_version_4(folder / "config.json")
    model, rows = load_model(folder), random_rows(5)
    flags = ["--model", folder, "--quant", "none", "--data", write_rows(folder / "rows.jsonl", rows)]
    verdict.close(f"{name}: loss", floe.evaluate(*flags)["loss"], mean_loss(model, rows))
    check_adapter(floe, verdict, folder, rows)
    check_nf4(floe, verdict, folder, rows)
    if "longrope" in name:  # Floe differs for a row that may grow past the original length, as docs/models.md says
        rows = [row for row in rows if not 44 - NEW_TOKENS < len(row["input_ids"]) <= 44]
    write_rows(folder / "rows.jsonl", ({"input_ids": row["input_ids"]} for row in rows))
    got = [row["prediction_ids"] for row in floe.generate(*flags, "--max-new-tokens", NEW_TOKENS)]
    expected = [greedy_tokens(model, row["input_ids"], NEW_TOKENS) for row in rows]
    verdict.check(got == expected, f"{name}: {sum(map(len, expected))} greedy tokens")


def check_layouts(floe: Floe, verdict: Verdict, folder: Path) -> None:
    for count in (1, 7, 9):
        prompts = [row["input_ids"] for row in random_rows(count)]
        data = write_rows(folder / "prompts.jsonl", ({"input_ids": ids} for ids in prompts))
        for temperature in (0, 1):
            flags = ["--model", folder, "--data", data, "--max-new-tokens", 8, "--temperature", temperature]
            alone = floe.generate(*flags)
            same = all(floe.generate(*flags, "--pp", stages, ranks=4) == alone for stages in (1, 2, 4))
            verdict.check(
                same and [row["input_ids"] for row in alone] == prompts,
                f"{count} prompts at temperature {temperature} on 4 ranks, with 1, 2 and 4 stages",
            )


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", help="the starts of the variants' names (all)")
    args, verdict = parser.parse_args(), Verdict()
    names = [name for name in VARIANTS if name.startswith(tuple(args.names or [""]))]
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            check_variant(args.floe, verdict, Path(scratch, name), name)
        check_layouts(args.floe, verdict, Path(scratch, names[-1]))
    return verdict.status


if __name__ == "__main__":
    sys.exit(main())
