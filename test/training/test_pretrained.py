"""Training of pretrained models, which these tests download."""

import onnx
import pytest
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from test_graph_builder import assert_gradients_match, both_passes, build, weights_of
from test_ort_module import assert_follows_eager
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error:ORTModule")


def test_pretrained_distilbert_follows_eager():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    no_dropout = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, **no_dropout).train()
    texts = ["a fine film", "dull, and far too long", "I loved it", "what a waste"]
    batch = hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    labels = torch.tensor([0, 1, 0, 1])
    assert_follows_eager(
        model, lambda m, _: m(**batch, labels=labels).loss, torch.optim.SGD, lr=1e-4
    )


def test_the_gradients_of_minilm_are_pytorchs():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    weights = weights_of(onnx.load(path))
    reference = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    parameters = {k: p for k, p in reference.named_parameters() if not k.startswith("pooler")}
    # The exporter transposed the matrices, and dropped their names.
    layout = {}
    for key, p in parameters.items():
        [name] = (
            [key] if key in weights else [k for k, x in weights.items() if torch.equal(x, p.t())]
        )
        layout[name] = p, (lambda x: x) if key in weights else torch.t
    builder = build(path, list(layout))
    for batch, length in (2, 7), (1, 12):
        ids, mask = torch.randint(1000, 9000, (batch, length)), torch.ones(batch, length).long()
        mask[0, 5:] = 0
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        output = reference(**inputs).last_hidden_state
        seed = torch.randn_like(output)
        forward, actual = both_passes(builder, weights | inputs | {"last_hidden_state_grad": seed})
        assert_close(forward["last_hidden_state"], output, atol=1e-4, rtol=1e-4)
        found = torch.autograd.grad(output, [p for p, _ in layout.values()], seed)
        assert_gradients_match(
            actual,
            {f"{k}_grad": turn(x) for (k, (_, turn)), x in zip(layout.items(), found, strict=True)},
        )
