#!/usr/bin/env python3
"""Write a Llama-2-7B-shaped bf16 checkpoint with random weights, to time loading and training on real text."""

import argparse
import shutil
from pathlib import Path

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a folder with Llama 2's tokenizer files")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.LlamaConfig(max_position_embeddings=4096)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(args.output, max_shard_size="5GB")
    for file in args.tokenizer.glob("tokenizer*.json"):
        shutil.copyfile(file, args.output / file.name)


if __name__ == "__main__":
    main()
