"""Workloads on pretrained models, with the weights just as their libraries load them."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from benchmark import samples
from benchmark.generation import TextGenerator, TransformersGenerator
from benchmark.precisions import FLOATS, PRECISIONS
from benchmark.workloads import Inputs, Setup, Step, Workload, inference_step

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "resnet18.a1_in1k"
INSTRUCTED = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each seed gives one input. A quantizer is not calibrated on those that are timed and checked.
RACED_SEEDS = range(4)
CALIBRATION_SEEDS = range(4, 20)
PROMPT_TOKENS = 128
REPLY_TOKENS = 16


class SentenceEncoder(nn.Module):
    """The model with the mean pooling and the normalization that its card prescribes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tokens = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return F.normalize((tokens * mask[..., None]).sum(1), dim=1)


def _texts(rows: int, length: int, seeds: range) -> list[Inputs]:
    tokenizer = hf.AutoTokenizer.from_pretrained(ENCODER)
    shape = {"padding": "max_length", "truncation": True, "max_length": length}
    batches = (
        tokenizer(samples.passages(rows, seed, longest=4), return_tensors="pt", **shape)
        for seed in seeds
    )
    return [(batch["input_ids"], batch["attention_mask"]) for batch in batches]


def _photographs(seeds: range) -> list[Inputs]:
    return [(samples.photograph(seed),) for seed in seeds]


def _centered(logits: torch.Tensor) -> torch.Tensor:
    """A common shift changes no probability, but would make a relative error look small."""
    return logits.float() - logits.float().mean(-1, keepdim=True)


def _encoding(rows: int, length: int) -> Workload:
    def build(setup: Setup) -> Step:
        model = SentenceEncoder(hf.AutoModel.from_pretrained(ENCODER, dtype=setup.dtype))
        return inference_step(model, _texts(rows, length, RACED_SEEDS), setup)

    return Workload(
        build,
        "pretrained",
        gpu_gib=1,
        exports=True,
        precisions=tuple(PRECISIONS),
        calibration=functools.partial(_texts, rows, length, CALIBRATION_SEEDS),
    )


def resnet18_image(setup: Setup) -> Step:
    import timm

    model = timm.create_model(CLASSIFIER, pretrained=True)
    step = inference_step(model, _photographs(RACED_SEEDS), setup)
    logits = step.answer
    assert logits is not None
    return Step(step.run, answer=lambda: _centered(logits()))


def _generation(setup: Setup, cached: int, count: int) -> Step:
    """A step reads the prompt's tokens from `cached` on, and chooses `count` more."""
    tokenizer = hf.AutoTokenizer.from_pretrained(INSTRUCTED)
    message = {"role": "user", "content": f"Summarize this. {' '.join(samples.SENTENCES)}"}
    text = tokenizer(tokenizer.apply_chat_template([message], tokenize=False))["input_ids"]
    prompt, reply = text[:PROMPT_TOKENS], text[PROMPT_TOKENS:][:count]
    model = hf.AutoModelForCausalLM.from_pretrained(INSTRUCTED, dtype=setup.dtype)
    wrapped = setup.wrap(model.to(setup.device))
    generator = wrapped if isinstance(wrapped, TextGenerator) else TransformersGenerator(wrapped)
    if cached:
        generator.generate(prompt, 0, 1)
    return Step(
        lambda: generator.generate(prompt, cached, count),
        answer=lambda: _centered(generator.logits(prompt, cached, reply)),
    )


def _generating(cached: int, count: int) -> Workload:
    return Workload(
        functools.partial(_generation, cached=cached, count=count),
        "pretrained",
        gpu_gib=2,
        precisions=tuple(PRECISIONS),
        generates=True,
        streams_weights=cached > 0,
    )


DOWNLOADED = {
    "minilm_query": _encoding(rows=1, length=16),
    "minilm_batch": _encoding(rows=16, length=64),
    "resnet18_image": Workload(
        resnet18_image,
        "pretrained",
        gpu_gib=1,
        exports=True,
        precisions=(*FLOATS, "int8"),
        calibration=functools.partial(_photographs, CALIBRATION_SEEDS),
        is_convolutional=True,
    ),
    "smollm_prompt": _generating(cached=0, count=1),
    "smollm_decode": _generating(cached=PROMPT_TOKENS - 1, count=REPLY_TOKENS),
}
