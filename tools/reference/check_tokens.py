#!/usr/bin/env python3
"""Compares `floe tokenize` with Hugging Face on a JSON Lines file. Needs tokenizers and transformers.

Rows of `text`, `prompt` and `completion`, or `input` and `output` are checked against tokenizers, ids and labels.
Rows of `messages` are checked against apply_chat_template, and their labels must hold every assistant turn.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

NO_LABEL = -100
Row = dict[str, Any]


class Reference:
    def __init__(self, model: Path, chat_template: Path | None) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for file in [*model.glob("*.json"), *model.glob("*.txt"), *model.glob("*.jinja")]:
                shutil.copyfile(file, folder / file.name)
            spec = folder / "tokenizer.json"
            if spec.exists():
                drop_unreadable_merges(spec)
            self.auto: Any = AutoTokenizer.from_pretrained(folder)
            self.plain: Any = Tokenizer.from_file(str(spec)) if spec.exists() else self.auto.backend_tokenizer
        self.chat_template = chat_template.read_text(encoding="utf-8") if chat_template else None
        wrapped = self.plain.encode("a")
        self.start: list[int] = wrapped.ids[: wrapped.special_tokens_mask.index(0)]

    def encode(self, text: str) -> list[int]:
        return list(self.plain.encode(text, add_special_tokens=False).ids)

    def fault(self, row: Row, got: Row) -> str | None:
        if "messages" in row:
            return self.conversation_fault(row, got)
        prompt = self.start + self.encode(row.get("prompt") or row.get("input") or "")
        answer = self.encode(next(row[key] for key in ("completion", "output", "text") if key in row))
        if answer[-1:] != [self.auto.eos_token_id]:
            answer.append(self.auto.eos_token_id)
        return difference("input_ids", got, prompt + answer) or difference(
            "labels", got, [NO_LABEL] * len(prompt) + answer
        )

    def conversation_fault(self, row: Row, got: Row) -> str | None:
        ids = self.auto.apply_chat_template(
            row["messages"], tools=row.get("tools"), chat_template=self.chat_template, return_dict=True
        )["input_ids"]
        learned = self.auto.decode([label for label in got["labels"] if label != NO_LABEL])
        for message in row["messages"]:
            if (
                message["role"] == "assistant"
                and self.auto.decode(self.encode(message["content"])).strip() not in learned
            ):
                return difference("input_ids", got, ids) or "an assistant turn is not among the labels"
        return difference("input_ids", got, ids)


def drop_unreadable_merges(path: Path) -> None:
    """Some copies of Llama 2's file merge tokens that hold a space. tokenizers rejects these; none can apply."""
    spec = json.loads(path.read_text(encoding="utf-8"))
    merges = spec["model"]["merges"]
    spec["model"]["merges"] = [merge for merge in merges if not isinstance(merge, str) or merge.count(" ") == 1]
    path.write_text(json.dumps(spec), encoding="utf-8")


def difference(key: str, got: Row, expected: list[int]) -> str | None:
    actual: list[int] = got[key]
    if actual == expected:
        return None
    at = next(index for index in range(len(actual) + 1) if actual[index : index + 1] != expected[index : index + 1])
    return f"{key} differ at {at}: {actual[at : at + 8]}, expected {expected[at : at + 8]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a folder with tokenizer files")
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines, in which every row has an answer")
    parser.add_argument("--chat-template", type=Path)
    parser.add_argument("--floe", default="./floe")
    args = parser.parse_args()

    command = [args.floe, "tokenize", "--model", args.model, "--data", args.data, "--seq-len", "10000000"]
    if args.chat_template:
        command += ["--chat-template", args.chat_template]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    rows = [json.loads(line) for line in args.data.read_bytes().splitlines() if line.strip()]
    if len(lines) != len(rows):
        print(f"floe gave {len(lines)} rows of {len(rows)}")
        return 1

    reference = Reference(args.model, args.chat_template)
    faults = [
        f"row {number}: {fault}"
        for number, (row, line) in enumerate(zip(rows, lines, strict=True), start=1)
        if (fault := reference.fault(row, json.loads(line)))
    ]
    print(*faults[:5], f"{len(rows) - len(faults)} of {len(rows)} rows match", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
