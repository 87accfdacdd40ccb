"""Classifies sentences with DistilBERT, on the "ort" device and compiled, against eager PyTorch."""

import argparse
import copy
import functools
import statistics
import zlib
from typing import Any

import torch
import transformers
from benchmark.timing import seconds

import torch_ort.eager

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "A quiet, patient film that earns every one of its surprises.",
    "A dull, overlong mess with nothing to say.",
    "The soup was cold and the waiter was colder.",
    "It compiled on the first try and ran twice as fast.",
]
LAPS = 20

Inputs = dict[str, torch.Tensor]


def pretrained(sentences: list[str]) -> tuple[Any, Inputs]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.DistilBertForSequenceClassification.from_pretrained(MODEL)
    encoded = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
    return model, {name: encoded[name] for name in ("input_ids", "attention_mask")}


def untrained(sentences: list[str]) -> tuple[Any, Inputs]:
    config = transformers.DistilBertConfig(id2label={0: "NEGATIVE", 1: "POSITIVE"})

    def token(word: str) -> int:
        return 1 + zlib.crc32(word.encode()) % int(config.vocab_size - 1)

    words = [["[CLS]", *each.split()][: config.max_position_embeddings] for each in sentences]
    rows = [torch.tensor([token(word) for word in row]) for row in words]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    model = transformers.DistilBertForSequenceClassification(config)
    return model, {"input_ids": ids, "attention_mask": (ids != 0).long()}


@torch.no_grad()
def classify(model: Any, inputs: Inputs) -> torch.Tensor:
    logits: torch.Tensor = model(**{name: x.to(model.device) for name, x in inputs.items()}).logits
    return logits.cpu()


def tuning(memory: torch.device) -> str:
    """What the executor has chosen for this machine."""
    if memory.type == "cuda":
        return f"{torch_ort.stats()['graphs_specialized']} graphs frozen or captured for replay"
    return f"{torch.backends.cpu.get_cpu_capability()} kernels, threads: {torch.get_num_threads()}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/demo", description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences = parser.parse_args().sentences
    print(f"Loading {MODEL}")
    try:
        model, inputs = pretrained(sentences)
    except OSError:
        print("It cannot be downloaded (offline?). With random weights, the labels mean nothing.")
        model, inputs = untrained(sentences)

    eager = model.eval().to("cuda" if torch_ort.executor() == "cuda" else "cpu")
    ours = {
        "the device": copy.deepcopy(eager).to("ort"),
        "compiled": torch.compile(eager, backend="ort", options={"freeze": True}),
    }
    calls = {name: functools.partial(classify, each, inputs) for name, each in ours.items()}
    first_calls = {name: seconds(call) for name, call in calls.items()}
    calls["eager"] = functools.partial(classify, eager, inputs)
    # In turns, so that whatever else the machine does slows all alike.
    laps = [{name: seconds(call) for name, call in calls.items()} for _ in range(LAPS)]
    times = {name: statistics.median(lap[name] for lap in laps) for name in calls}
    expected = calls["eager"]()

    print()
    for sentence, chances in zip(sentences, calls["the device"]().softmax(-1), strict=True):
        print(f"  {model.config.id2label[int(chances.argmax())]}  {chances.max():6.1%}  {sentence}")
    print(f"\nexecutor    {torch_ort.executor()}, with {tuning(eager.device)}")
    print(
        f"eager       {times['eager'] * 1e3:.1f} ms on {eager.device.type} (median of {LAPS} calls)"
    )
    for name, first_call in first_calls.items():
        torch_ort.reset_stats()
        difference = (calls[name]() - expected).abs().max()
        stats = torch_ort.stats()
        gain, fallbacks = times["eager"] / times[name], sum(stats["fallbacks"].values())
        print(f"{name:<12}{times[name] * 1e3:.1f} ms, {gain:.2f} times eager's speed")
        print(f"  first call {first_call:.2f} s, largest difference in the logits {difference:.1e}")
        print(f"  graphs per call {stats['graphs_run']}, fallbacks {fallbacks}")


if __name__ == "__main__":
    main()
