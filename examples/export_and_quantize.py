"""Exports a text classifier to ONNX, quantizes it with ONNX Runtime, and compares the answers."""

import argparse
from pathlib import Path

import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quant_pre_process, quantize_dynamic

import torch_ort.eager

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "A quiet, patient film that earns every one of its surprises.",
    "A dull, overlong mess with nothing to say.",
    "The soup was cold.",
]
INPUTS = ("input_ids", "attention_mask")


def in_a_session(path: Path, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    session = onnxruntime.InferenceSession(path)
    [logits] = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return torch.from_numpy(logits)


def on_the_device(path: Path, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    model = torch_ort.load_onnx(path).to("ort")
    logits: torch.Tensor = model(**{name: x.to("ort") for name, x in inputs.items()})
    return logits.cpu()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write float32.onnx and int8.onnx")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    exported, quantized = arguments.folder / "float32.onnx", arguments.folder / "int8.onnx"

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(arguments.model).float()

    def encode(sentences: list[str]) -> dict[str, torch.Tensor]:
        encoded = tokenizer(sentences, padding=True, return_tensors="pt")
        return {name: encoded[name] for name in INPUTS}

    axes = {name: {0: "batch", 1: "length"} for name in INPUTS}
    torch_ort.export(model, (), exported, axes, kwargs=encode(["Any text", "will do."]))
    quant_pre_process(exported, quantized)
    # Without reduce_range, ONNX Runtime's products overflow on x86 processors that lack VNNI.
    quantize_dynamic(quantized, quantized, per_channel=True, reduce_range=True)

    inputs = encode(SENTENCES)
    expected = model(**inputs).logits

    def report(title: str, logits: torch.Tensor) -> None:
        labels = " ".join(model.config.id2label[i] for i in logits.argmax(-1).tolist())
        print(f"  {title:<10} {labels}  error {(logits - expected).norm() / expected.norm():.2%}")

    print(*SENTENCES, sep="\n")
    report("PyTorch", expected)
    for path in (exported, quantized):
        print(f"{path.name}, {path.stat().st_size / 1e6:.1f} MB")
        report("session", in_a_session(path, inputs))
        report("load_onnx", on_the_device(path, inputs))


if __name__ == "__main__":
    main()
