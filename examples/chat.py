"""Chats in the terminal with a language model that is quantized as it loads. Ctrl-D ends it."""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import torch_ort.eager


class TimedStreamer(transformers.TextStreamer):  # type: ignore[misc]
    """Prints a reply as it grows, and notes when each token arrives."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.started = time.perf_counter()
        self.arrivals: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals.append(time.perf_counter())
        super().put(tokens)

    def speed(self) -> str:
        first, *rest = self.arrivals
        wait = f"first token after {first - self.started:.2f} s"
        return f"{wait}, then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else wait


def questions() -> Iterator[str]:
    while True:
        try:
            if question := input("> ").strip():
                yield question
        except EOFError:
            print()
            return


def encode_latest(tokenizer: Any, messages: list[dict[str, str]], limit: int) -> Any:
    """The prompt for as many of the latest turns as fit in `limit` tokens, or None if none does."""
    for start in range(0, len(messages), 2):
        prompt = tokenizer.apply_chat_template(
            messages[start:], add_generation_prompt=True, return_tensors="pt"
        )
        if prompt.input_ids.size(1) <= limit:
            return prompt
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scheme", choices=["int8", "int4"], default="int8")
    parser.add_argument("--context", type=int, default=2048, help="tokens of history and reply")
    parser.add_argument("--reply", type=int, default=256, help="the most tokens in a reply")
    arguments = parser.parse_args()
    if not 0 < arguments.reply < arguments.context:
        parser.error("--reply must be above 0 and below --context")
    limit = arguments.context - arguments.reply

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    if tokenizer.chat_template is None:
        parser.error(f"{arguments.model} has no chat template. Choose an instruction-tuned model")
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model = torch_ort.quantize(model, arguments.scheme).to("ort")

    history: list[dict[str, str]] = []
    for question in questions():
        messages = [*history, {"role": "user", "content": question}]
        prompt = encode_latest(tokenizer, messages, limit)
        if prompt is None:
            print(f"That does not fit in {limit} tokens. Raise --context.", file=sys.stderr)
            continue
        streamer = TimedStreamer(tokenizer)
        [tokens] = model.generate(
            **prompt.to("ort"),
            # With a cache of one size, each decoding step is replayed without the model's Python.
            cache_implementation="static",
            max_cache_len=arguments.context,
            max_new_tokens=arguments.reply,
            streamer=streamer,
        )
        print(f"[{streamer.speed()}]")
        reply = tokenizer.decode(tokens[prompt.input_ids.size(1) :], skip_special_tokens=True)
        history = [*messages, {"role": "assistant", "content": reply}]


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
