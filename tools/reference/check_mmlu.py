#!/usr/bin/env python3
"""Compares `floe eval --metric mmlu`, under several batch sizes and layouts, with the same rule in transformers, on a
small random Llama."""

import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from check_tokens import Reference
from common import Row, Verdict, parser_for, random_model, read_rows


def accuracy_by_subject(model: Any, tokenizer: Reference, questions: list[Row]) -> dict[str, float]:
    letters = [tokenizer.encode(letter)[0] for letter in "ABCD"]
    marks = defaultdict(list)
    for question in questions:
        prompt = torch.tensor([tokenizer.start + tokenizer.encode(question["input"])])
        logits = model(input_ids=prompt, logits_to_keep=1).logits[0, -1]
        marks[question["subject"]].append("ABCD"[int(logits[letters].argmax())] == question["output"])
    return {subject: statistics.fmean(right) for subject, right in marks.items()}


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder with Llama 2's tokenizer files")
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines of input, output and subject")
    args, verdict = parser.parse_args(), Verdict()

    model = random_model("llama", vocab_size=32000, hidden_size=64, num_hidden_layers=2, intermediate_size=64)
    expected = accuracy_by_subject(model, Reference(args.tokenizer, None), read_rows(args.data))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for file in args.tokenizer.glob("tokenizer*.json"):
            shutil.copyfile(file, Path(folder, file.name))
        flags = ["--metric", "mmlu", "--model", folder, "--quant", "none", "--data", args.data]
        for batch, ranks, stages in ((1, 1, 1), (16, 1, 1), (7, 4, 1), (16, 4, 2), (16, 4, 4)):
            got = args.floe.evaluate(*flags, "--batch-size", batch, "--pp", stages, ranks=ranks)
            layout = f"batches of {batch} on {ranks} ranks in {stages} stages"
            verdict.close(layout, got["mmlu_accuracy"], statistics.fmean(expected.values()))
            verdict.check(got["mmlu_subjects"] == expected, f"{layout}: {len(expected)} subjects")
    return verdict.status


if __name__ == "__main__":
    sys.exit(main())
