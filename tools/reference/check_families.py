#!/usr/bin/env python3
"""Compares losses and greedy tokens with transformers' on a small random checkpoint of each family and variant, and
generation on four ranks with generation on one."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import (
    Floe,
    Verdict,
    greedy_tokens,
    load_model,
    mean_loss,
    parser_for,
    random_model,
    random_rows,
    write_rows,
)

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
    "opt": {},
}


def spell_as_version_4(path: Path) -> None:
    config = json.loads(path.read_text(encoding="utf-8"))
    rope = config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    if rope["rope_type"] == "linear":
        rope["type"] = rope.pop("rope_type")
    path.write_text(json.dumps(config), encoding="utf-8")


def check_variant(floe: Floe, verdict: Verdict, folder: Path, name: str) -> None:
    random_model(name.split()[0], **VARIANTS[name]).save_pretrained(
        folder, max_shard_size="300KB" if "sharded" in name else "1GB"
    )
    if "transformers 4" in name:
        spell_as_version_4(folder / "config.json")
    model, rows = load_model(folder), random_rows(5)
    flags = ["--model", folder, "--quant", "none", "--data", write_rows(folder / "rows.jsonl", rows)]
    verdict.close(f"{name}: loss", floe.evaluate(*flags)["loss"], mean_loss(model, rows))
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
    floe, verdict = parser_for(__doc__).parse_args().floe, Verdict()
    with tempfile.TemporaryDirectory() as scratch:
        for name in VARIANTS:
            check_variant(floe, verdict, Path(scratch, name), name)
        check_layouts(floe, verdict, Path(scratch, "llama"))
    return verdict.status


if __name__ == "__main__":
    sys.exit(main())
