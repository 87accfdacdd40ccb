"""Teaches a chat model to turn requests into commands, with a LoRA adapter from PEFT.

The training loop is plain PyTorch. The requests come from templates that a language model wrote.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import torch_ort.eager  # noqa: F401

TEMPLATES = [
    "Turn {state} the {thing} in the {room}.",
    "Please switch the {room} {thing} {state}.",
    "I want the {thing} {state} in the {room}.",
]
ROOMS = ["kitchen", "garage", "bedroom", "office", "hall", "porch", "pantry", "nursery", "shed"]
THINGS = ["light", "fan", "heater", "radio", "kettle", "humidifier", "projector", "alarm", "oven"]
PAIRS = [
    (template.format(room=room, thing=thing, state=state), f"set({room}.{thing}, {state})")
    for template in TEMPLATES
    for room in ROOMS
    for thing in THINGS
    for state in ("on", "off")
]
UNSEEN = [
    ("Turn off the printer in the attic.", "set(attic.printer, off)"),
    ("Could you put the cellar pump on?", "set(cellar.pump, on)"),
]


def prompt_for(tokenizer: Any, request: str) -> list[int]:
    messages = [{"role": "user", "content": request}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids)


def loss_on(model: Any, tokenizer: Any, pairs: list[tuple[str, str]]) -> Any:
    """The loss on the commands alone. A label of -100 leaves out a prompt's token, or padding."""
    ids, labels = [], []
    for request, command in pairs:
        prompt = prompt_for(tokenizer, request)
        answer = [*tokenizer.encode(command, add_special_tokens=False), tokenizer.eos_token_id]
        ids.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([-100] * len(prompt) + answer))
    # The padding comes last, where a causal model needs no mask for it.
    pad = torch.nn.utils.rnn.pad_sequence
    return model(
        input_ids=pad(ids, batch_first=True).to("ort"),
        labels=pad(labels, batch_first=True, padding_value=-100).to("ort"),
    ).loss


@torch.no_grad()
def report(title: str, model: Any, tokenizer: Any) -> None:
    print(f"{title}: loss {loss_on(model.eval(), tokenizer, UNSEEN):.3f} on unseen requests")
    for request, _ in UNSEEN:
        ids = torch.tensor([prompt_for(tokenizer, request)]).to("ort")
        [tokens] = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, do_sample=False
        )
        answer = tokenizer.decode(tokens[ids.size(1) :], skip_special_tokens=True)
        print(f"  {request} -> {answer!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", type=Path, help="the folder to save the adapter in")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rate", type=float, default=1e-3, help="the learning rate")
    arguments = parser.parse_args()
    arguments.adapter.mkdir(parents=True, exist_ok=True)  # so that a bad path fails before training

    random.seed(0)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    if tokenizer.chat_template is None:
        parser.error(f"{arguments.model} has no chat template. Choose an instruction-tuned model")
    base = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=8)
    model = peft.get_peft_model(base, config).to("ort")
    report("Before", model, tokenizer)

    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.rate)
    model.train()
    for step in range(1, arguments.steps + 1):
        loss = loss_on(model, tokenizer, random.sample(PAIRS, 4))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step:>2}: loss {loss.item():.3f}")

    model.save_pretrained(arguments.adapter)
    print(f"Saved the adapter in {arguments.adapter}")
    # As another program would: the pretrained model, with the adapter from the folder.
    report("After", peft.PeftModel.from_pretrained(model.unload(), arguments.adapter), tokenizer)


if __name__ == "__main__":
    main()
