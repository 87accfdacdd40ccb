"""A fine-tune with Transformers' `Trainer`. Run as a script, it is one rank of several."""

import os
import sys
from pathlib import Path

import torch
import transformers as hf

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STEPS = 4


def tiny(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"vocab_size": 2000, "dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}
    rates = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], dropout)
    return hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**sizes, **rates))


def pretrained():
    rates = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    return hf.DistilBertForSequenceClassification.from_pretrained(DISTILBERT, **rates)


def examples():
    ids = torch.randint(1000, 2000, (32, 12), generator=torch.Generator().manual_seed(0))
    masks = torch.arange(12) < 6 + ids[:, :1] % 7
    return [
        {"input_ids": row, "attention_mask": mask.long(), "labels": row[1] % 2, "unused": "text"}
        for row, mask in zip(ids, masks, strict=True)
    ]


def trainer_of(model, folder, **options):
    usual = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 8 // int(os.environ.get("WORLD_SIZE", 1)),
        "learning_rate": 0.05,
        "optim": "sgd",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "average_tokens_across_devices": False,  # which would scale this loss by the ranks
    }
    arguments = hf.TrainingArguments(str(folder), **(usual | options))
    return hf.Trainer(model, arguments, train_dataset=examples(), eval_dataset=examples())


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def fine_tune(model, folder, **options):
    trainer = trainer_of(model, folder, **options)
    trainer.train()
    return losses_of(trainer)


if __name__ == "__main__":
    import torch_ort.eager

    folder, model = Path(sys.argv[1]), pretrained()
    losses = fine_tune(model, folder, learning_rate=1e-3)
    result = {
        "losses": losses,
        "device": str(model.device),
        "weight": model.pre_classifier.weight.cpu(),
        "fallbacks": torch_ort.stats()["fallbacks"],
    }
    torch.save(result, folder / f"{os.environ['RANK']}.pt")
