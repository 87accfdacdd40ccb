"""Fine-tunes pretrained DistilBERT on the "ort" device to tell cooking from computing.

The training loop is plain PyTorch. Run it with `--device cpu` to compare. The sentences and their
labels were written by a language model.
"""

import argparse
from typing import Any

import torch
import transformers

import torch_ort.eager

MODEL = "distilbert/distilbert-base-uncased"
TOPICS = {
    "cooking": [
        "Simmer the lentils until they are soft.",
        "Fold the egg whites gently into the batter.",
        "The dough needs an hour to rise.",
        "Season the soup with salt and a squeeze of lemon.",
        "Roast the peppers until the skins blister.",
        "Let the steak rest before you slice it.",
        "Toast the spices in a dry pan.",
        "Rinse the rice twice in cold water.",
    ],
    "computing": [
        "The compiler warned about an unused variable.",
        "Restart the server after changing the settings.",
        "This query needs an index to run quickly.",
        "The cache is cleared when the process exits.",
        "Merge the branch once the tests pass.",
        "A race between two threads corrupted the file.",
        "The packet was dropped by the firewall.",
        "Allocate the buffer before the loop starts.",
    ],
}
UNSEEN = ["Whisk the cream until it thickens.", "The kernel crashed while loading a driver."]


def fine_tune(
    device: str | torch.device, steps: int, dropout: float
) -> tuple[list[float], list[str]]:
    """Returns each step's loss, and the topics that the model then gives the unseen sentences."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.DistilBertForSequenceClassification.from_pretrained(
        MODEL,
        dropout=dropout,
        attention_dropout=dropout,
        seq_classif_dropout=dropout,
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, total_iters=steps)

    def encode(sentences: list[str]) -> Any:
        encoded = tokenizer(
            sentences, padding=True, return_tensors="pt", return_token_type_ids=False
        )
        return encoded.to(device)

    losses = []
    labels = torch.tensor([0, 0, 1, 1]).to(device)
    model.train()
    for step in range(steps):
        batch = [rows[(2 * step + i) % len(rows)] for rows in TOPICS.values() for i in range(2)]
        loss = model(**encode(batch), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step + 1:>2}: loss {losses[-1]:.4f}")

    with torch.no_grad():
        guesses = model.eval()(**encode(UNSEEN)).logits.argmax(-1).tolist()
    return losses, [list(TOPICS)[guess] for guess in guesses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="ort")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--dropout", type=float, default=0.1)
    arguments = parser.parse_args()
    _, topics = fine_tune(arguments.device, arguments.steps, arguments.dropout)
    for sentence, topic in zip(UNSEEN, topics, strict=True):
        print(f"{topic}: {sentence}")
    print(torch_ort.stats())


if __name__ == "__main__":
    main()
