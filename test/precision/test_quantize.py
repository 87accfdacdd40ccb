"""`torch_ort.quantize`."""

import copy
import pickle

import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers as hf
from support import count
from support.exporting import ops_in, run
from support.replaying import replaying
from torch import nn
from torch.testing import assert_close

import torch_ort

ERRORS = {"int8": 0.03, "int4": 0.3}
pytestmark = pytest.mark.filterwarnings("error:torch_ort.quantize")
schemes = pytest.mark.parametrize("scheme", ERRORS)


def error(actual, expected):
    return ((actual.cpu().float() - expected.cpu().float()).norm() / expected.cpu().norm()).item()


def mlp():
    return nn.Sequential(nn.Linear(70, 96), nn.GELU(), nn.Linear(96, 33, bias=False))


def decoder(kind="llama"):
    sizes = {"vocab_size": 200, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
    config = hf.AutoConfig.for_model(kind, tie_word_embeddings=True, eos_token_id=None, **sizes)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 20, 3, bias=False),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(20, 5),
    ).eval()  # fmt: skip


def bytes_of(model):
    return sum(x.nbytes for x in model.state_dict().values())


@schemes
@pytest.mark.parametrize("rows", [0, 1, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_it_is_near_the_float_model_on_any_device(scheme, rows, dtype, device):
    model, x = mlp().to(dtype), torch.randn(rows, 70).to(dtype)
    expected, moved = model(x), copy.deepcopy(model).to(device)
    assert torch_ort.quantize(model, scheme) is model
    torch_ort.quantize(moved, scheme)
    assert_close(moved.state_dict(), model.state_dict(), check_device=False, rtol=0, atol=0)
    for actual in model(x), moved(x.to(device)):
        assert (actual.dtype, actual.shape) == (dtype, expected.shape)
        assert rows == 0 or 0 < error(actual, expected) < ERRORS[scheme]
    assert count("fallbacks") == {}


@schemes
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text"])
@torch.no_grad()
def test_a_decoder_shrinks_and_keeps_its_head_tied(kind, scheme):
    model, ids = decoder(kind), torch.randint(200, (2, 9))
    expected, before = model(ids).logits, sum(x.nbytes for x in model.parameters())
    torch_ort.quantize(model, scheme).to("ort:1")
    assert bytes_of(model) < 0.31 * before and all(x.dim() == 1 for x in model.parameters())
    assert model.get_input_embeddings().scheme == "int8" and model.dtype == torch.float32
    assert error(model(ids.to("ort:1")).logits, expected) < ERRORS[scheme]
    settings = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    texts = [
        model.generate(ids.to("ort:1"), cache_implementation=x, **settings)
        for x in (None, "static")
    ]
    assert texts[0].tolist() == texts[1].tolist()
    assert count("calls_replayed") > 0 and count("fallbacks") == {}
    model.get_input_embeddings().scales.zero_()
    assert not model.lm_head(torch.ones(64, device="ort:1")).any()


@schemes
@torch.no_grad()
def test_it_is_saved_copied_and_loaded(scheme, tmp_path):
    model, ids = torch_ort.quantize(decoder("gpt2"), scheme), torch.randint(200, (1, 9))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights")
    loaded = torch_ort.quantize(decoder("gpt2"), scheme)
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
    for other in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_close(other(ids).logits, model(ids).logits, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"Missing key.*codes"):
        loaded.load_state_dict(decoder("gpt2").state_dict())


def test_the_stored_form():
    layer = nn.Linear(3, 1, bias=False)
    layer.weight.data = torch.tensor([[-4.0, 1, 2.5]])
    int8, int4 = (torch_ort.quantize(copy.deepcopy(layer), x).state_dict() for x in ERRORS)
    assert_close(
        dict(int8),
        {"codes": torch.tensor([[-127, 32, 79]]).char(), "scales": torch.tensor([[4 / 127]])},
    )
    assert int4["codes"].tolist() == [[0xA0, 0x8D, *[0x88] * 14]]
    assert_close(int4["scales"], torch.tensor([[0.5]]).bfloat16())


@schemes
@torch.no_grad()
def test_it_is_replayed_and_compiled(scheme, device):
    model, x = torch_ort.quantize(mlp(), scheme).to(device), torch.randn(8, 70, device=device)
    jitted, compiled = torch_ort.jit(model), torch.compile(model, backend="ort", fullgraph=True)
    with replaying(2):
        assert_close([jitted(x).cpu() for _ in range(4)], [model(x).cpu()] * 4)
    for rows in 8, 5, 7:
        assert_close(compiled(x[:rows]).cpu(), model(x[:rows]).cpu(), rtol=1e-3, atol=1e-3)
    assert count("fallbacks") == {}


@schemes
@pytest.mark.parametrize("where", ["cpu", "ort:1"])
def test_gradients_are_those_of_the_dequantized_weights(scheme, where):
    layer = torch_ort.quantize(nn.Linear(70, 9), scheme).to(where)
    x, gradient = torch.randn(6, 70, device=where, requires_grad=True), torch.randn(6, 9).to(where)
    actual = torch.autograd.grad(layer(x), (x, layer.bias), gradient)
    assert_close(
        [x.cpu() for x in actual], [(gradient @ layer.weight).cpu(), gradient.sum(0).cpu()]
    )


@schemes
@pytest.mark.parametrize(("kind", "target"), [("llama", "v_proj"), ("gpt2", "c_attn")])
def test_lora_trains_and_is_not_merged_into_nothing(scheme, kind, target):
    base = torch_ort.quantize(decoder(kind), scheme).to("ort:1")
    settings = peft.LoraConfig(target_modules=[target], fan_in_fan_out=kind == "gpt2")
    model, ids, losses = (
        peft.get_peft_model(base, settings),
        torch.randint(200, (2, 9)).to("ort:1"),
        [],
    )
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.02)
    for _ in range(15):
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    assert losses[-1] < 0.97 * losses[0] and count("fallbacks") == {}
    with pytest.raises(RuntimeError, match="cannot be changed"):
        model.merge_and_unload()


@schemes
@torch.no_grad()
def test_an_exported_file_multiplies_in_integers(scheme, path):
    model, ids = torch_ort.quantize(decoder(), scheme), torch.randint(200, (2, 9))
    torch_ort.export(lambda ids: model(ids).logits, ids, path)
    assert "MatMulNBits" in ops_in(path) and path.stat().st_size < 2 * bytes_of(model)
    for actual in run(path, ids)[0], torch_ort.load_onnx(path)(ids):
        assert error(actual, model(ids).logits) < 0.03


@torch.no_grad()
def test_calibrated_convolutions(device, path):
    model, x = convnet(), torch.randn(4, 3, 12, 12)
    expected = model(x)
    torch_ort.quantize(model, "int8", lambda model: [model(torch.randn_like(x)) for _ in range(4)])
    assert model[0].codes.dtype == model[3].codes.dtype == torch.int8
    assert 0 < error(model(x), expected) < ERRORS["int8"]
    torch_ort.export(model, x, path)
    assert "ConvInteger" in ops_in(path) and error(run(path, x)[0], model(x)) < 0.01
    moved = copy.deepcopy(model).to(device)
    assert all(error(moved(x.to(device)), model(x)) < 0.01 for _ in range(6))
    assert count("fallbacks") == {}
    with torch.enable_grad():
        assert torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0].any()


@torch.no_grad()
def test_code_that_reads_a_weight_gets_its_values():
    layer, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    expected, weight = layer(x), layer.linear1.weight.clone()
    with pytest.warns(UserWarning, match="self_attn.out_proj: other code"):
        torch_ort.quantize(layer, "int8")
    assert error(layer(x), expected) < 0.01
    assert (layer.linear1.weight.dtype, layer.linear1.weight.shape) == (torch.float32, (64, 32))
    assert error(F.linear(x, layer.linear1.weight.T.T), F.linear(x, weight)) < 0.01
    assert error(torch.as_tensor(layer.linear1.weight.tolist()), weight) < 0.01
    assert error(layer.linear1.weight.requires_grad_(False)[3].clone(), weight[3]) < 0.01


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: nn.init.zeros_(layer.weight),
        lambda layer: layer.weight.data[1].copy_(torch.ones(4)),
        lambda layer: layer.weight.T.__setitem__(0, 1),
        lambda layer: torch.neg(torch.ones(4, 4), out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.ones(4, 4)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(4, 4))),
    ],
)
def test_a_write_to_a_weight_is_an_error(change):
    with pytest.raises(RuntimeError, match="cannot be changed"):
        change(torch_ort.quantize(nn.Linear(4, 4), "int8"))


def test_save_pretrained_writes_nothing_that_would_load_as_random_weights(tmp_path):
    model = torch_ort.quantize(decoder(), "int8")
    model.tie_weights()
    with pytest.raises(RuntimeError, match=r"Save its state_dict\(\)"):
        copy.deepcopy(model).save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_prompt_tuning_finds_a_quantized_embedding(kind):
    def loss_and_gradient(base):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, settings).eval()
        (loss := model(ids, labels=ids).loss).backward()
        return loss, model.prompt_encoder.default.embedding.weight.grad

    settings = peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, prompt_tuning_init="SAMPLE_VOCAB"
    )
    floats, ids = decoder(kind).to("ort:1"), torch.randint(200, (2, 9)).to("ort:1")
    base = torch_ort.quantize(copy.deepcopy(floats), "int8")
    names = list(base.state_dict())
    for actual, expected in zip(loss_and_gradient(base), loss_and_gradient(floats), strict=True):
        assert error(actual, expected) < ERRORS["int8"]
    assert list(base.state_dict()) == names and count("fallbacks") == {}


def test_peft_trains_a_float_copy_of_a_head(tmp_path):
    base, ids = torch_ort.quantize(decoder(), "int8"), torch.randint(200, (2, 9))
    expected = base(ids).logits
    settings = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(base, settings).to("ort:1")
    (logits := model(ids.to("ort:1")).logits).sum().backward()
    assert error(logits, expected) < 0.02 and base.lm_head.modules_to_save.default.weight.grad.any()
    model.save_pretrained(tmp_path)
    assert "base_model.model.lm_head.weight" in safetensors.torch.load_file(
        tmp_path / "adapter_model.safetensors"
    )


@torch.no_grad()
def test_a_head_keeps_its_weight_when_the_embedding_is_replaced():
    def untied():
        model = torch_ort.quantize(decoder(), "int8")
        model.set_input_embeddings(nn.Embedding(200, 64))
        return model

    model, other, ids = untied(), untied().to("ort:1"), torch.randint(200, (1, 3))
    other.load_state_dict(model.state_dict())
    assert error(other(ids.to("ort:1")).logits, model(ids).logits) < 1e-4


def test_calibration_leaves_the_statistics_and_the_mode():
    model = torch_ort.quantize(
        convnet().train(), "int8", lambda model: model(torch.ones(2, 3, 9, 9))
    )
    assert model[1].training and not model[1].running_mean.any()
    with pytest.warns(UserWarning, match="0, 3, 6: it is quantized already"):
        torch_ort.quantize(model, "int4")


def test_layers_that_cannot_be_quantized_stay_and_are_listed():
    model = nn.ModuleDict(
        {
            "good": nn.Linear(4, 4),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "wide": nn.Linear(4, 4).double(),
            "broken": nn.Linear(4, 4),
            "shared": nn.Linear(4, 4),
            "bag": nn.EmbeddingBag(4, 4),
            "conv": nn.Conv1d(4, 4, 1),
            "depthwise": nn.Conv1d(4, 4, 1, groups=4),
        }
    )
    model.broken.weight.data[0, 0], model.bag.weight = torch.nan, model.shared.weight
    kinds = {name: type(x) for name, x in model.items()}
    with pytest.warns(UserWarning) as caught:
        torch_ort.quantize(model, "int4")
    assert [name for name, x in model.items() if type(x) is not kinds[name]] == ["good"]
    listed = [line.split(":")[0].strip() for line in str(caught[0].message).splitlines()[1:]]
    assert sorted(listed) == ["broken", "conv", "depthwise", "normed", "shared", "wide"]
    assert model.bag.weight is model.shared.weight


def fail(_model):
    raise KeyError("no samples")


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [(["int3"], ValueError), (["int8", []], TypeError), (["int8", fail], KeyError)],
)
def test_an_error_changes_nothing(arguments, kind):
    model = convnet()
    before = repr(model), copy.deepcopy(model.state_dict())
    with pytest.raises(kind):
        torch_ort.quantize(model, *arguments)
    assert repr(model) == before[0] and not model[0]._forward_pre_hooks
    assert_close(model.state_dict(), before[1])


@schemes
def test_an_input_of_another_width_is_an_error(scheme):
    with pytest.raises(RuntimeError, match=r"takes 70 features.*\[2, 71\]"):
        torch_ort.quantize(mlp(), scheme)(torch.ones(2, 71))
