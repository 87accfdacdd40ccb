"""Inputs and outputs: their names, their nesting, and caches."""

import copy
import dataclasses

import onnx
import pytest
import torch
import transformers
from support.exporting import assert_exported_like_eager, names_in, ops_in, run
from torch.testing import assert_close

import torch_ort


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    low: torch.Tensor
    high: torch.Tensor


def test_keywords_names_and_axes_by_name(path):
    def function(x, *, scale, shift=0):
        return x * scale + shift, x.sum(1)[1:]

    torch_ort.export(
        function,
        torch.ones(2, 3),
        path,
        {"rows": {0: "n"}, "scale": [0], "sums": {0: "others"}},
        kwargs={"shift": 2, "scale": torch.ones(2, 1)},
        input_names=["rows"],
        output_names=["scaled", "sums"],
    )
    assert names_in(path) == (["rows", "scale"], ["scaled", "sums"])
    assert onnx.load(path).graph.output[1].type.tensor_type.shape.dim[0].dim_param == "others"
    x, scale = torch.randn(5, 3), torch.randn(5, 1)
    assert_close(run(path, x, scale), function(x, scale=scale, shift=2))


def test_one_tensor_in_two_places_is_two_inputs(path):
    x = torch.ones(2)
    examples = [({"a": x, "b": [x, None, 3]},), ({"a": x * 5, "b": [x * 2, None, 3]},)]
    assert_exported_like_eager(path, lambda batch: batch["a"] - batch["b"][0], examples)
    assert names_in(path) == (["batch.a", "batch.b.0"], ["output"])


def test_tensors_in_other_objects_are_kept_and_come_last(path):
    def function(pair):
        return Pair(pair.low - 1, pair.high + 1), {"sum": pair.low + pair.high}

    example = (Pair(torch.zeros(2), torch.ones(2)),)
    torch_ort.export(function, example, path)
    assert names_in(path) == (["pair.low", "pair.high"], ["output", "output_1", "output_2"])
    low, high = torch.randn(2, 2)
    assert_close(run(path, low, high), [low + high, low - 1, high + 1])
    torch_ort.export(function, example, path, output_names="auto")
    assert names_in(path)[1] == ["output_1.sum", "output_0.low", "output_0.high"]


def test_an_input_a_weight_and_one_value_twice_as_outputs(path):
    weight = torch.randn(3)
    assert_exported_like_eager(path, lambda x: (x, weight, y := x + 1, y), [(torch.randn(3),)])


def test_export_changes_neither_the_module_nor_the_arguments(path):
    norm, x = torch.nn.BatchNorm1d(3), torch.randn(4, 3)
    before = copy.deepcopy((norm.state_dict(), x))
    torch_ort.export(lambda x: norm(x.mul_(2)), x, path, {0: {0: "batch"}}, verify=True)
    assert_close((norm.state_dict(), x), before, rtol=0, atol=0)


def decoder(kind, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, num_hidden_layers=1, num_key_value_heads=1, **sizes, **settings
    )
    config.initializer_range = 0.3
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def export_step(model, path, past):
    cache = model(torch.randint(50, (1, past))).past_key_values
    mask = torch.ones(1, past + 1, dtype=torch.int64)
    axes = {
        "input_ids": {0: "batch", 1: "length"},
        "attention_mask": {0: "batch", 1: "total"},
        "past_key_values": {0: "batch", 2: "past"},
    }
    kwargs = {"attention_mask": mask, "past_key_values": cache}
    tokens = torch.randint(50, (1, 1))
    torch_ort.export(model, tokens, path, axes, kwargs=kwargs, output_names="auto", verify=True)
    assert cache.get_seq_length() == past


@torch.no_grad()
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_decoder_reads_a_prompt_and_goes_on_from_its_cache(path, kind):
    model = decoder(kind)
    export_step(model, path, past=3)
    assert names_in(path)[1] == ["logits", "present.layers.0.keys", "present.layers.0.values"]
    assert "If" not in ops_in(path)
    tokens, cache, logits = torch.randint(50, (2, 7)), [torch.zeros(2, 1, 0, 8)] * 2, []
    for start, end in [(0, 4), (4, 5), (5, 7)]:
        step, *cache = run(path, tokens[:, start:end], torch.ones(2, end).long(), *cache)
        logits.append(step)
    assert_close(torch.cat(logits, 1), model(tokens).logits, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_model_refuses_lengths_beyond_its_window(path):
    export_step(decoder("mistral", sliding_window=16), path, past=3)
    tokens, empty = torch.randint(50, (1, 20)), torch.zeros(1, 1, 0, 8)
    with pytest.raises(Exception, match="only for sizes with"):
        run(path, tokens, torch.ones(1, 20).long(), empty, empty)


@torch.no_grad()
def test_a_window_that_has_slid_is_refused(path):
    with pytest.raises(NotImplementedError, match="has seen 6 tokens and holds 3"):
        export_step(decoder("mistral", sliding_window=4), path, past=6)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ({"x": torch.ones(2)}, {}, TypeError, "kwargs"),
        (torch.ones(2), {"input_names": ["a", "b"]}, ValueError, r"2 names.*\['x'\]"),
        (torch.ones(2), {"output_names": "y"}, TypeError, "list of names"),
        (torch.ones(2), {"output_names": ["x"]}, ValueError, "named 'x'"),
        (torch.ones(2), {"dynamic_axes": {"z": {0: "n"}}}, ValueError, "key 'z'"),
        (torch.ones(2), {"dynamic_axes": {"x": {0: 5}}}, TypeError, "needs a string"),
        (torch.ones(2), {"opset_version": 16}, ValueError, "17 to 23"),
    ],
)
def test_a_bad_signature_is_named(path, args, options, error, message):
    with pytest.raises(error, match=message):
        torch_ort.export(lambda x: x + 1, args, path, **options)
    assert not path.exists()


def test_axes_of_one_name_and_two_sizes_are_told_apart(path):
    torch_ort.export(lambda x: x + 1, torch.randn(2, 3), path, {"x": {0: "n", 1: "n"}})
    sizes = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    assert [size.dim_param for size in sizes] == ["n", "n_3"]
