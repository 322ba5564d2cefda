#!/usr/bin/env python3
"""Compares an unquantised Whisper's transcripts with transformers' greedy ones of the clips as librosa reads them, with
the language given and detected."""

import sys
from pathlib import Path

import transformers
from common import Verdict, clip_features, load_model, parser_for


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--data", type=Path, required=True, help="a folder of clips with metadata.csv")
    parser.add_argument("--language", default="en")
    args, verdict = parser.parse_args(), Verdict()

    model, tokenizer = load_model(args.model), transformers.AutoTokenizer.from_pretrained(args.model)
    for language in (args.language, None):
        flags = ["--language", language] if language else []
        for row in args.floe.generate("--model", args.model, "--quant", "none", "--data", args.data, *flags):
            features = clip_features(model, args.data / row["file_name"])
            ids = model.generate(features, language=language, task="transcribe", do_sample=False, num_beams=1)
            expected = str(tokenizer.decode(ids[0], skip_special_tokens=True)).strip()
            same = row["prediction"].strip() == expected
            detail = "" if same else f": {row['prediction']!r}, expected {expected!r}"
            verdict.check(same, f"{row['file_name']}, language {language or 'detected'}{detail}")
    return verdict.status


if __name__ == "__main__":
    sys.exit(main())
