"""Pretrained models, as their publisher and ONNX Runtime's optimizer write them."""

import copy
import os

import onnx
import pytest
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model
from scripts.onnx_speed import FILES
from support import count, to_cpu
from support.loading import (
    ORT,
    answers,
    assert_gives,
    assert_like_onnxruntime,
    declared,
    node_model,
)
from torch.testing import assert_close

import torch_ort

MINILM = "Xenova/all-MiniLM-L6-v2"
large = pytest.mark.skipif(
    not os.environ.get("ONNX_LARGE_FILES"), reason="downloads 480 MB; set ONNX_LARGE_FILES=1"
)


@pytest.fixture(scope="module")
def sentences():
    texts = ["The cat sits on the mat.", "A tiny file becomes a module, and is trained again."]
    tokens = hf.AutoTokenizer.from_pretrained(MINILM)(texts, padding=True, return_tensors="pt")
    return [tokens[name] for name in ("input_ids", "attention_mask", "token_type_ids")]


def test_minilm_gives_onnxruntimes_answers(sentences):
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    assert_like_onnxruntime(path, *sentences, atol=2e-5, rtol=1e-5)


def test_minilm_trains_on_the_device_and_is_saved(sentences, tmp_path):
    path, saved = hf_hub_download(MINILM, "onnx/model.onnx"), tmp_path / "model.onnx"
    module, inputs = torch_ort.load_onnx(path).to(ORT), [x.to(ORT) for x in sentences]
    optimizer, similarities = torch.optim.SGD(module.parameters(), 1e-2), []
    for _ in range(3):
        similarity = torch.cosine_similarity(*module(*inputs)[:, 0], 0)
        (-similarity).backward()
        assert all(p.grad is not None for p in module.parameters())
        optimizer.step()
        optimizer.zero_grad()
        similarities.append(similarity.item())
    assert similarities == sorted(set(similarities)) and count("fallbacks") == {}
    module.save_onnx(saved)
    assert_close(answers(saved, *sentences), to_cpu(module(*inputs)), atol=2e-5, rtol=1e-5)


def test_quantized_minilm_gives_onnxruntimes_answers(sentences):
    """One activation that rounds the other way changes thousands after it.

    So the quantizers are cut out, and both they and the rest get ONNX Runtime's values as inputs.
    """
    path = hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    model = onnx.load(path)
    graph, whole = model.graph, answers(path, *sentences, optimizes=True)
    quantizers = [copy.deepcopy(x) for x in graph.node if x.op_type == "DynamicQuantizeLinear"]
    cut = [name for node in quantizers for name in node.output]
    graph.output.extend(onnx.ValueInfoProto(name=node.input[0]) for node in quantizers)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in cut)
    results = answers(model, *sentences)
    floats, quantized = results[: -len(cut)], results[-len(cut) :]
    for i, x in enumerate(floats[1:]):
        quantizer = node_model("DynamicQuantizeLinear", [x], outputs=3)
        assert_gives(quantized[3 * i : 3 * i + 3], quantizer, x, atol=0, rtol=0)
    for node in quantizers:
        graph.node.remove(node)
    del graph.output[-len(cut) :]
    graph.input.extend(map(declared, cut, quantized))
    assert_gives(floats, model, *sentences, *quantized, atol=2e-5, rtol=1e-5)

    module = torch_ort.load_onnx(path).to(ORT)
    actual = to_cpu(module(*(x.to(ORT) for x in sentences)))
    assert torch.cosine_similarity(actual.mean(1), whole.mean(1)).min() > 0.99
    assert count("fallbacks") == {}


@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_minilm_after_the_transformer_optimizer(attention, sentences):
    options = FusionOptions("bert")
    options.use_multi_head_attention = attention == "MultiHeadAttention"
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    model = optimize_model(path, "bert", 12, 384, options, opt_level=0).model
    assert {attention, "SkipLayerNormalization", "BiasGelu"} <= {
        x.op_type for x in model.graph.node
    }
    assert_like_onnxruntime(model, *sentences, atol=2e-5, rtol=1e-5)


def spectrogram(waveform):
    spectrum = torch.stft(
        waveform.flatten(), 512, window=torch.hann_window(512), return_complex=True
    )
    return (spectrum.abs() + 0.01).log()


@large
@pytest.mark.parametrize("device", ["cpu", ORT])
def test_piper_speaks(device):
    path, inputs = FILES["piper"].download(), [*FILES["piper"].inputs((1, 32)).values()]
    with torch.no_grad():
        actual = torch_ort.load_onnx(path).to(device)(*(x.to(device) for x in inputs))
    assert_close(actual.cpu(), answers(path, *inputs), atol=1e-3, rtol=0)


@large
@pytest.mark.parametrize("name", ["kokoro", "kokoro-int8"])
@pytest.mark.parametrize("device", ["cpu", ORT])
def test_kokoro_speaks(name, device):
    """Its waveform depends on the phases of rounding noise, and its length on rounded durations.
    So this compares the lengths, and the mean spectra."""
    path, inputs = FILES[name].download(), [*FILES[name].inputs((1, 32)).values()]
    with torch.no_grad():
        actual = torch_ort.load_onnx(path).to(device)(*(x.to(device) for x in inputs)).cpu()
    expected = answers(path, *inputs)
    assert actual.isfinite().all() and count("fallbacks") == {}
    # One activation that is quantized the other way can change the length by a tenth.
    assert actual.numel() == pytest.approx(expected.numel(), rel=0.15 if "int8" in name else 0)
    ours, theirs = (spectrogram(x).mean(1) for x in (actual, expected))
    assert (ours - theirs).abs().mean() < 0.2 < theirs.std() / 2
