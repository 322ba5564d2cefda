#!/usr/bin/env python3
"""Checks `floe convert` and `floe merge` on a small random Llama: the quantised tensors against those that bitsandbytes
makes, the merged weights against PEFT's, and losses and greedy tokens in transformers against Floe's."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import peft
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
from safetensors.torch import load_file

FORMATS = ("nf4", "nf4 --no-double-quant", "fp4", "fp4 --no-double-quant", "int8")


def roundings(weight: torch.Tensor, name: str, written: dict[str, torch.Tensor], flags: str) -> dict[str, torch.Tensor]:
    """For each part, three rows on a scale of -1 to 1: its exact values, bitsandbytes' and Floe's."""
    if flags == "int8":
        codes, scales, _ = bnb.functional.int8_vectorwise_quant(weight.half())
        exact = weight.half() / scales[:, None]
        return {
            "codes": torch.stack([exact, codes / 127, written[name] / 127]).flatten(1),
            "scales": torch.stack([scales, scales, written[name.removesuffix("weight") + "SCB"]]),
        }
    packs = "--no-double-quant" not in flags
    codes, state = bnb.functional.quantize_4bit(weight, blocksize=64, quant_type=flags[:3], compress_statistics=packs)
    blocks = weight.float().view(-1, 64)
    scales = blocks.abs().amax(1)
    values = [
        table[torch.cat([pairs >> 4, pairs & 15], 1).flatten().long()]
        for table, pairs in ((state.code, codes), (written[name + ".quant_map"], written[name]))
    ]
    rows = [scales, state.absmax, written[name + ".absmax"]]
    if packs:
        groups = written[name + ".nested_absmax"].repeat_interleave(256)[: len(scales)]
        rows = [(scales - state.offset) / groups, state.state2.code[rows[1].long()], state.state2.code[rows[2].long()]]
    return {"codes": torch.stack([(blocks / scales[:, None]).flatten(), *values]), "scales": torch.stack(rows)}


def check_codes(verdict: Verdict, original: Path, converted: Path, flags: str) -> None:
    """The two may differ only where the exact value lies halfway between their choices."""
    written, weights = load_file(converted / "model.safetensors"), load_file(original / "model.safetensors")
    matrices = [roundings(weight, name, written, flags) for name, weight in weights.items() if "_proj" in name]
    for part in ("codes", "scales"):
        exact, theirs, ours = torch.cat([matrix[part] for matrix in matrices], 1)
        differing = (theirs - ours).abs() > 1e-6
        off_tie = float(((exact - (theirs + ours) / 2).abs() * differing).max())
        verdict.check(
            off_tie < 5e-5,
            f"{converted.name}: {int(differing.sum())} of {len(exact)} {part} differ, within {off_tie:.0e} of a tie",
        )


def check_outputs(floe: Floe, verdict: Verdict, folder: Path, *flags: object) -> Any:
    """The folder in transformers against Floe run with `flags`."""
    model, rows = load_model(folder), random_rows(3)
    data = write_rows(folder / "rows.jsonl", rows)
    verdict.close(f"{folder.name}: loss", floe.evaluate(*flags, "--data", data)["loss"], mean_loss(model, rows))
    write_rows(data, ({"input_ids": row["input_ids"]} for row in rows))
    got = [row["prediction_ids"] for row in floe.generate(*flags, "--data", data, "--max-new-tokens", 12)]
    verdict.check(got == [greedy_tokens(model, row["input_ids"], 12) for row in rows], f"{folder.name}: greedy tokens")
    return model


def check_merge(floe: Floe, verdict: Verdict, original: Path, name: str, config: Any) -> None:
    adapted: Any = peft.get_peft_model(load_model(original), config).eval()
    for key, parameter in adapted.named_parameters():
        if "lora_" in key:
            parameter.normal_(0, 0.1)
    adapter = original.with_name(name)
    adapted.save_pretrained(adapter)
    for quant in ("none", "nf4", "int8"):
        merged = original.with_name(f"{name} merged over {quant}")
        flags = ["--model", original, "--init-adapter", adapter, "--quant", quant]
        floe.run("merge", *flags, "--dtype", "fp32", "--output", merged)
        model = check_outputs(floe, verdict, merged, *flags)
        if quant == "none":
            ids = torch.arange(3, 60)[None]
            miss = float((model(input_ids=ids).logits - adapted(input_ids=ids).logits).abs().max())
            verdict.check(miss < 1e-4, f"{merged.name}: logits within {miss:.1e} of PEFT's unmerged ones")


def main() -> int:
    floe, verdict = parser_for(__doc__).parse_args().floe, Verdict()
    with tempfile.TemporaryDirectory() as scratch:
        for dtype in ("float16", "bfloat16", "float32"):
            original = Path(scratch, dtype)
            random_model("llama", dtype=dtype, intermediate_size=328).save_pretrained(original)
            for flags in FORMATS:
                converted = Path(scratch, f"{dtype} to {flags}")
                floe.run("convert", "--model", original, "--quant", *flags.split(), "--output", converted)
                check_codes(verdict, original, converted, flags)
                if dtype == "float32" or flags == "nf4":
                    check_outputs(floe, verdict, converted, "--model", original, "--quant", *flags.split())
        targets = ["q_proj", "v_proj", "down_proj"]
        for name, config in {
            "LoRA": peft.LoraConfig(r=5, lora_alpha=8, target_modules=targets),
            "rsLoRA": peft.LoraConfig(r=8, use_rslora=True, target_modules="all-linear"),
            "AdaLoRA": peft.AdaLoraConfig(init_r=6, target_r=2, total_step=10, target_modules=targets),
        }.items():
            check_merge(floe, verdict, original, name, config)
    return verdict.status


if __name__ == "__main__":
    sys.exit(main())
