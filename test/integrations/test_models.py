"""Whole models. On a GPU they have random weights, so that no download is needed."""

import copy

import pytest
import torch
import torchvision
import transformers
from support import count
from torch.testing import assert_close

import torch_ort

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def tokens():
    return {"input_ids": torch.randint(1000, 20000, (2, 12))}


def padded_tokens():
    mask = torch.ones(2, 12, dtype=torch.int64)
    mask[1, torch.randint(4, 11, ()) :] = 0
    return {**tokens(), "attention_mask": mask}


def distilbert(pretrained, **config):
    kind = transformers.DistilBertForSequenceClassification
    if pretrained:
        return kind.from_pretrained(DISTILBERT), padded_tokens
    return kind(transformers.DistilBertConfig(**config)), padded_tokens


def distilgpt2(pretrained):
    kind = transformers.GPT2LMHeadModel
    if pretrained:
        return kind.from_pretrained("distilbert/distilgpt2"), tokens
    return kind(transformers.GPT2Config(n_layer=6)), tokens


def resnet18(pretrained):
    if pretrained:
        import timm

        model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    else:
        model = torchvision.models.resnet18()
    return model, lambda: {"x": torch.randn(2, 3, 224, 224)}


@torch.no_grad()
def logits(model, inputs):
    parameter = next(model.parameters())
    moved = {
        name: x.to(parameter.device, parameter.dtype if x.is_floating_point() else x.dtype)
        for name, x in inputs.items()
    }
    output = model.eval()(**moved)
    return getattr(output, "logits", output).cpu().float()


@pytest.mark.parametrize("build", [distilbert, resnet18, distilgpt2])
def test_matches_cpu_and_reuses_its_graphs(device, executor, build):
    reference, make_inputs = build(pretrained=executor != "cuda")
    model = copy.deepcopy(reference).to(device)
    for _ in range(2):
        torch_ort.reset_stats()
        inputs = make_inputs()
        assert_close(logits(model, inputs), logits(reference, inputs), rtol=0, atol=1e-3)
        assert count("fallbacks") == {}
    assert count("graphs_run") > 0
    assert (count("graphs_lowered"), count("graphs_compiled"), count("kernels_compiled")) == (
        0,
        0,
        0,
    )


@pytest.mark.parametrize("build", [distilbert, resnet18, distilgpt2])
def test_bfloat16_is_as_accurate_as_pytorchs(device, build):
    reference, make_inputs = build(pretrained=False)
    inputs = make_inputs()
    exact = logits(reference, inputs)
    pytorchs_error = (logits(reference.bfloat16(), inputs) - exact).abs().max()
    error = (logits(reference.to(device), inputs) - exact).abs().max()
    assert error <= 3 * pytorchs_error
    assert count("fallbacks") == {}


def test_a_distilbert_layer_is_at_most_14_steps(fused_device):
    def steps(layers):
        model, make_inputs = distilbert(pretrained=False, n_layers=layers)
        model.to(fused_device)
        torch_ort.reset_stats()
        logits(model, make_inputs())
        return count("kernel_launches") + count("library_calls")

    assert 0 < steps(3) - steps(1) <= 2 * 14


def test_a_mixture_of_experts(device):
    widths = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 100}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**widths, **heads, num_hidden_layers=2, num_local_experts=4)
    model, inputs = (
        transformers.MixtralForCausalLM(config),
        {"input_ids": torch.randint(100, (2, 7))},
    )
    expected = logits(model, inputs)
    assert_close(logits(model.to(device), inputs), expected)
    assert count("fallbacks") == {}
