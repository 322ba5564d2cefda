"""What the comparisons with Hugging Face share: running Floe, loading its models in transformers, and the verdict."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import librosa
import torch
import transformers

NO_LABEL = -100
Row = dict[str, Any]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--floe", type=Floe, default="./floe")
    return parser


class Floe:
    def __init__(self, program: str) -> None:
        self.program = program

    def run(self, *arguments: object, ranks: int = 1) -> str:
        launcher = ["mpirun", "--oversubscribe", "--allow-run-as-root", "-np", str(ranks)] if ranks > 1 else []
        command = [*launcher, self.program, *map(str, arguments), "--threads", str(torch.get_num_threads())]
        done = subprocess.run(command, check=False, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(f"{' '.join(command)}\n{done.stderr}")
        return done.stdout

    def rows(self, *arguments: object, ranks: int = 1) -> list[Row]:
        return [json.loads(line) for line in self.run(*arguments, ranks=ranks).split("\n") if line]

    def evaluate(self, *arguments: object, ranks: int = 1) -> Row:
        return self.rows("eval", "--json", "--device", "cpu", *arguments, ranks=ranks)[0]

    def generate(self, *arguments: object, ranks: int = 1) -> list[Row]:
        return self.rows("generate", "--device", "cpu", *arguments, ranks=ranks)


class Verdict:
    def __init__(self) -> None:
        self.status = 0

    def check(self, passed: bool, what: str) -> None:
        print("ok  " if passed else "FAIL", what, flush=True)
        self.status |= not passed

    def close(self, what: str, got: float, expected: float, tolerance: float = 2e-5) -> None:
        self.check(abs(got - expected) <= tolerance * abs(expected), f"{what}: {got:.6f}, expected {expected:.6f}")


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def write_rows(path: Path, rows: Iterable[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def auto_class(config: Any) -> Any:
    if config.model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    multimodal = hasattr(config, "text_config")
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def random_model(family: str, **settings: Any) -> Any:
    """Weights are large enough, and norms and biases uneven enough, for any mistake to show in the loss."""
    sizes = {"vocab_size": 300, "hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    sizes |= {"ffn_dim": 192} if family == "opt" else {"intermediate_size": 192, "num_key_value_heads": 2}
    if family == "t5":
        sizes = {"vocab_size": 300, "d_model": 128, "d_ff": 192, "num_layers": 2, "num_heads": 3}
        sizes |= {"decoder_start_token_id": 0}
    sizes |= {"eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 0}
    if "text_config" in settings:
        settings |= {"text_config": sizes | settings["text_config"]}
        sizes = {"eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **(sizes | settings))
    model = auto_class(config).from_config(config).eval()
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if parameter.dim() == 1 and name.endswith("weight") else 0.0, 0.1)
        # These families do not scale their scores. Left so large, those magnify fp32's rounding thousands of times.
        if name.endswith("Attention.q.weight") or (family.startswith("gemma4") and name.endswith("k_norm.weight")):
            parameter /= 8
    return model


def random_rows(count: int) -> list[Row]:
    rows = [torch.randint(3, 300, (2 + 17 * index % 61,)).tolist() for index in range(count)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def load_model(folder: Path | str) -> Any:
    """In fp32. bitsandbytes rounds activations too, which Floe does not, so its layers are expanded to plain ones."""
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        sys.exit(f"transformers does not load {folder} cleanly: {report}")
    for name, layer in list(model.named_modules()):
        if isinstance(layer, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            plain.weight.data, plain.bias = dequantized(layer.weight), layer.bias
            model.set_submodule(name, plain)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
    return torch.nn.Module.float(model).eval()  # its own float() refuses a model that was quantised


def dequantized(weight: Any) -> torch.Tensor:
    if weight.dtype == torch.int8:
        return torch.as_tensor(bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB))
    weight.quant_state.dtype = torch.float32
    return torch.as_tensor(bnb.functional.dequantize_4bit(weight.data, weight.quant_state))


def clip_features(model: Any, clip: Path | str) -> torch.Tensor:
    extractor = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
    samples, _ = librosa.load(clip, sr=16000)
    return torch.as_tensor(extractor(samples, sampling_rate=16000, return_tensors="pt").input_features)


def mean_loss(model: Any, rows: list[Row]) -> float:
    return float(loss_tensor(model, rows))


def loss_tensor(model: Any, rows: list[Row]) -> torch.Tensor:
    """Over all labelled tokens of rows that have `labels`, and `input_ids` or `audio`."""
    total, count = torch.zeros((), dtype=torch.float64), 0
    for row in rows:
        labels = torch.tensor([row["labels"]])
        if "audio" in row:
            loss = model(input_features=clip_features(model, row["audio"]), labels=labels).loss
        else:
            loss = model(input_ids=torch.tensor([row["input_ids"]]), labels=labels).loss
            labels = labels if model.config.is_encoder_decoder else labels[:, 1:]
        labelled = int((labels != NO_LABEL).sum())
        total, count = total + loss * labelled, count + labelled
    return total / count


def greedy_tokens(model: Any, prompt: list[int], count: int) -> list[int]:
    """Without the end token, as Floe gives them."""
    ids = torch.tensor([prompt])
    whole = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    new = whole[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    return [token for token in new if token != model.generation_config.eos_token_id]
