"""Classifies sentences with DistilBERT on the "ort" device, and compares with eager PyTorch."""

import argparse
import copy
import functools
import statistics
import zlib
from typing import Any

import torch
import transformers
from timing import seconds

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
    lazy = copy.deepcopy(eager).to("ort")
    first_call = seconds(lambda: classify(lazy, inputs))
    # In turns, so that whatever else the machine does slows both.
    calls = [functools.partial(classify, each, inputs) for each in (lazy, eager)]
    laps = [[seconds(call) for call in calls] for _ in range(LAPS)]
    lazy_time, eager_time = map(statistics.median, zip(*laps, strict=True))
    tuning = "captured for replay" if eager.device.type == "cuda" else "with frozen weights"
    tuned = torch_ort.stats()["graphs_specialized"]
    torch_ort.reset_stats()
    logits = classify(lazy, inputs)
    stats = torch_ort.stats()

    print()
    for sentence, chances in zip(sentences, logits.softmax(-1), strict=True):
        print(f"  {model.config.id2label[int(chances.argmax())]}  {chances.max():6.1%}  {sentence}")
    print(f"\nexecutor            {torch_ort.executor()}")
    print(f"largest difference  {(logits - classify(eager, inputs)).abs().max():.1e} in the logits")
    print(f"eager on {eager.device.type:<11}{eager_time * 1e3:.1f} ms (median of {LAPS} calls)")
    print(f"ort                 {lazy_time * 1e3:.1f} ms (the first call took {first_call:.2f} s)")
    print(f"graphs per call     {stats['graphs_run']}, from {stats['ops_recorded']} ops")
    print(f"tuned graphs        {tuned}, {tuning}")
    print(f"fallbacks           {sum(stats['fallbacks'].values())}")


if __name__ == "__main__":
    main()
