import copy
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import count
from support.training import (
    DESCRIPTION,
    assert_same_bits,
    batch,
    network,
    train,
    trainer_of,
    weights,
)
from torch import nn
from torch.testing import assert_close

import torch_ort
from torch_ort._writing import model as written
from torch_ort.training import ORTTrainer, ORTTrainerOptions, amp, optim


def test_a_small_bert_follows_a_plain_loop(device, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 64}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=2, **sizes, **no_dropout)).train()
    axes = ["batch", "length"]
    description = {
        "inputs": [("input_ids", axes), ("labels", axes)],
        "outputs": [("loss", [], True)],
    }
    options = {
        "device": {"id": str(device)},
        "lr_scheduler": optim.LinearWarmupLRScheduler(20, 0.1),
    }
    trainer = ORTTrainer(
        copy.deepcopy(model),
        description,
        optim.AdamConfig(lr=0.01, lambda_coef=0.01),
        options=options,
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 2, 20)
    for step in range(20):
        if step == 3:
            torch_ort.reset_stats()
        ids = torch.randint(64, (4, 12))
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        assert_close(trainer.train_step(ids, labels=ids).cpu(), loss, atol=1e-3, rtol=0)
    assert (count("fallbacks"), count("graphs_lowered")) == ({}, 0)

    trainer.save_as_onnx(tmp_path / "bert.onnx")
    ids = torch.randint(64, (3, 5))
    session = onnxruntime.InferenceSession(tmp_path / "bert.onnx")
    [saved] = session.run(None, {"input_ids": ids.numpy(), "labels": ids.numpy()})
    assert_close(torch.tensor(saved), trainer.eval_step(ids, ids).cpu())


def test_four_accumulated_batches_equal_one_of_four_times_the_size(device):
    whole, parts = (
        trainer_of(on=device),
        trainer_of(on=device, batch={"gradient_accumulation_steps": 4}),
    )
    for step in range(3):
        x, labels = batch(step, 32)
        whole.train_step(x, labels)
        before = weights(parts)
        for piece in zip(x.chunk(4), labels.chunk(4), strict=True):
            assert_same_bits(weights(parts), before)
            parts.train_step(piece)
    assert_close(weights(parts), weights(whole))
    assert (parts.train_step_info.step, parts.train_step_info.optimization_step) == (12, 3)


def test_frozen_weights_keep_their_bits(device):
    before = network().state_dict()
    trainer = trainer_of(
        None,
        optim.AdamConfig(lambda_coef=0.5),
        device,
        utils={"frozen_weights": ["0.weight", "4.bias"]},
    )
    train(trainer, range(3))
    assert [k for k, x in weights(trainer).items() if torch.equal(x, before[k])] == [
        "0.weight",
        "4.bias",
    ]


def test_the_next_trainer_may_train_what_this_one_froze():
    model = network()
    train(trainer_of(model, utils={"frozen_weights": ["0.weight"]}), range(2))
    train(trainer_of(model), range(1))
    assert not torch.equal(model[0].weight.cpu(), network()[0].weight)


def test_a_batch_norm_that_is_kept_in_evaluation_stays_there():
    model = network().insert(1, nn.BatchNorm1d(16).eval())
    trainer = trainer_of(model)
    for step in (trainer.train_step, trainer.eval_step, trainer.train_step):
        step(*batch(0))
    assert model.training and model[1].running_mean.count_nonzero() == 0


def test_settings_may_change_between_steps_but_not_the_groups():
    config = optim.SGDConfig([{"params": ["0.bias"]}], lr=0.1)
    trainer = trainer_of(config=config)
    config.params = [{"params": ["0.bias"], "lr": 0.0}]
    train(trainer, range(1))
    before = network().state_dict()
    assert [k for k, x in weights(trainer).items() if torch.equal(x, before[k])] == ["0.bias"]
    config.params.append({"params": ["0.weight"]})
    with pytest.raises(ValueError, match="which group cannot change"):
        train(trainer, range(1))


class Named(nn.Linear):
    def forward(self, x, label):
        logits = super().forward(x)
        return {"penalty": logits.sum(), "loss": F.cross_entropy(logits, label), "logits": logits}


def test_outputs_that_match_only_in_part_are_refused():
    model, (x, label) = Named(6, 3), batch(0)
    expected = model(x, label)["loss"].item()
    assert ORTTrainer(model, DESCRIPTION, optim.SGDConfig()).eval_step(x, label)[
        0
    ].item() == pytest.approx(expected)
    description = DESCRIPTION | {"outputs": [("loss", [], True), ("scores", [8, 3])]}
    with pytest.raises(ValueError, match="neither by name nor in order"):
        ORTTrainer(model, description, optim.SGDConfig()).train_step(x, label)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(3, 1, 8, dropout=0.0, batch_first=True)

    def forward(self, x):
        mask = torch.tensor([[0, -torch.inf], [0, 0]], device=x.device)
        return self.layer(x.view(-1, 2, 3), mask)[:, -1]


@pytest.mark.parametrize("as_onnx", [False, True])
def test_a_models_constants_are_saved_and_not_trained(as_onnx, tmp_path):
    model, path, (x, labels) = Masked(), tmp_path / "model.onnx", batch(0, 5)
    if as_onnx:
        torch.onnx.export(
            model,
            (x,),
            path,
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
    trainer = ORTTrainer(
        onnx.load(path) if as_onnx else model, DESCRIPTION, optim.LambConfig(lr=0.01), loss_fn
    )
    first, *_, last = train(trainer, [0] * 4)
    assert last < first and min(x.numel() for x in weights(trainer).values()) > 1
    trainer.save_as_onnx(path)
    loss, _ = onnxruntime.InferenceSession(path).run(
        None, {"x": x.numpy(), "label": labels.numpy()}
    )
    assert loss == pytest.approx(trainer.eval_step(x, labels)[0].item(), abs=1e-5)


def test_deterministic_runs_repeat_bit_for_bit(device):
    def run():
        model, seen = network(dropout=0.3), []
        model.register_forward_hook(
            lambda *_: seen.append(torch.are_deterministic_algorithms_enabled())
        )
        trainer = trainer_of(model, on=device, debug={"deterministic_compute": True})
        losses = train(trainer, range(6))
        assert all(seen) and not torch.are_deterministic_algorithms_enabled()
        return {"losses": losses, **trainer.state_dict()}

    assert_same_bits(run(), run())


def test_mixed_precision_skips_an_overflow_and_follows_float32(device):
    scaler = amp.DynamicLossScaler(loss_scale=2**22)
    mixed = trainer_of(on=device, mixed_precision={"enabled": True, "loss_scaler": scaler})
    before, info = weights(mixed), mixed.train_step_info
    assert mixed.train_step(*batch(0))[1].dtype == torch.float16
    assert (info.all_finite, info.optimization_step, scaler.loss_scale) == (False, 0, 2**21)
    assert_same_bits(weights(mixed), before)
    scaler.loss_scale = 2**10
    assert train(mixed, range(8)) == pytest.approx(train(trainer_of(on=device), range(8)), abs=5e-3)
    assert (info.all_finite, info.optimization_step, count("fallbacks")) == (True, 8, {})


def test_mixed_precision_has_a_scaler_by_default():
    options = trainer_of(mixed_precision={"enabled": True}).options
    assert options.mixed_precision.loss_scaler.loss_scale == 2**16


def test_fetches_select_outputs_and_change_nothing_else():
    plain, choosy = trainer_of(), trainer_of()
    for step, fetches in enumerate([["logits"], ["loss"], ["logits", "loss"], []]):
        expected = dict(zip(["loss", "logits"], plain.train_step(*batch(step)), strict=True))
        choosy.train_step_info.fetches = fetches
        chosen = [expected[name] for name in fetches or expected]
        assert_close(choosy.train_step(*batch(step)), chosen[0] if len(chosen) == 1 else chosen)
    assert_same_bits(weights(choosy), weights(plain))
    choosy.train_step_info.fetches = ["logit"]
    with pytest.raises(ValueError, match="did you mean 'logits'"):
        choosy.train_step(*batch(0))


def test_evaluation_has_no_dropout_and_changes_nothing():
    trainer, (x, labels) = trainer_of(network(dropout=0.5), on="cpu"), batch(0, 5)
    before = trainer.state_dict()
    loss, logits = trainer.eval_step(x.numpy(), label=labels)
    assert_same_bits(trainer.state_dict(), before)
    assert_close((loss, logits), (F.cross_entropy(network()(x), labels), network()(x)))
    assert not torch.equal(trainer.train_step(x, labels)[1], logits)


@pytest.mark.parametrize("opset", [20, 23])
def test_a_saved_model_runs_anywhere_and_trains_on_as_the_module_does(opset, tmp_path):
    path, config = tmp_path / "model.onnx", optim.SGDConfig(lr=0.1)
    trainer = trainer_of(None, config, _internal_use={"onnx_opset_version": opset})
    with pytest.raises(RuntimeError, match="needs a step first"):
        trainer.save_as_onnx(path)
    train(trainer, range(2))
    trainer.save_as_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).opset_import[0].version == opset
    for size in (1, 3):
        x, labels = batch(0, size)
        outputs = onnxruntime.InferenceSession(path).run(
            ["loss", "logits"], {"x": x.numpy(), "label": labels.numpy()}
        )
        assert_close(
            list(map(torch.tensor, outputs)), trainer.eval_step(x, labels), check_device=False
        )
    reopened = ORTTrainer(onnx.load(path), DESCRIPTION, config)
    assert train(reopened, range(4)) == pytest.approx(train(trainer, range(4)), abs=1e-5)


def test_weights_that_one_file_cannot_hold_go_beside_it(tmp_path, monkeypatch):
    trainer, path, (x, labels) = trainer_of(), tmp_path / "model.onnx", batch(0)
    train(trainer, range(2))
    monkeypatch.setattr(written, "PROTOBUF_LIMIT", 1000)
    trainer.save_as_onnx(path)
    assert (tmp_path / "model.onnx.data").stat().st_size == 16 * 16 * 4
    feed = {"x": x.numpy(), "label": labels.numpy()}
    [logits] = onnxruntime.InferenceSession(path).run(["logits"], feed)
    assert_close(torch.from_numpy(logits), trainer.eval_step(x, labels)[1].cpu())


def test_an_onnx_model_trains_as_its_module_does(device, tmp_path):
    torch.onnx.export(
        network().eval(),
        (batch(0)[0],),
        tmp_path / "model.onnx",
        input_names=["x"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    frozen = {"utils": {"frozen_weights": ["3.bias"]}}
    from_onnx = trainer_of(onnx.load(tmp_path / "model.onnx"), on=device, **frozen)
    from_module = trainer_of(on=device, **frozen)
    assert train(from_onnx, range(5)) == pytest.approx(train(from_module, range(5)), abs=1e-5)
    assert_close(weights(from_onnx), weights(from_module))
    assert count("fallbacks") == {}
    from_onnx.save_as_onnx(tmp_path / "trained.onnx")
    saved = {
        x.name: onnx.numpy_helper.to_array(x)
        for x in onnx.load(tmp_path / "trained.onnx").graph.initializer
    }
    assert_same_bits({k: torch.tensor(saved[k]) for k in weights(from_onnx)}, weights(from_onnx))


@pytest.mark.parametrize("good_steps", [2, 3])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda x, y: (x, y + 3), IndexError, "out of"),
        (lambda x, y: (x[:, :5], y), ValueError, r"'x' has the shape \[8, 5\]"),
        (lambda x, y: (x, y[:7]), ValueError, "batch is 8"),
        (lambda x, y: (x,), TypeError, "takes the inputs"),
        (lambda x, y: (x, None), TypeError, "'label' must be a tensor"),
    ],
)
def test_a_bad_batch_is_an_error_and_loses_nothing(bad, error, message, good_steps, device):
    models = (network().insert(1, nn.BatchNorm1d(16)) for _ in range(2))
    hit, spared = (
        trainer_of(x, optim.SGDConfig(lr=0.1), device, batch={"gradient_accumulation_steps": 2})
        for x in models
    )
    train(hit, range(good_steps))
    for step in hit.train_step, hit.eval_step:
        with pytest.raises(error, match=message):
            step(*bad(*batch(0)))
    assert train(hit, range(good_steps, 6)) == pytest.approx(train(spared, range(6))[good_steps:])
    assert_close(weights(hit), weights(spared))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": [("x", "batch")]}, r"\('x', 'batch'\) of model_desc\['inputs'\]"),
        ({"inputs": [("x", [1.5])]}, r"\('x', \[1.5\]\)"),
        ({"inputs": [("x", [1], True)]}, r"\('x', \[1\], True\)"),
        ({"inputs": [("x", [1]), ("x", [1])]}, "'x' twice"),
        ({"inputs": []}, "list of entries"),
        ({"outputs": [("loss", [])]}, "exactly one"),
        ({"outputs": [("a", [], True), ("b", [], True)]}, r"\['a', 'b'\]"),
        ({"outputs": [("logits", []), ("loss", [], True)]}, "loss as its first output"),
        ({"output": []}, "did you mean 'outputs'"),
    ],
)
def test_a_malformed_description_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        ORTTrainer(network(), DESCRIPTION | changes, optim.SGDConfig(), F.cross_entropy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": {"gradient_accumulation": 2}}, "mean 'batch.gradient_accumulation_steps'"),
        ({"frozen_weights": []}, "mean 'utils.frozen_weights'"),
        ({"utils.grad_norm_clip": False}, "nested dicts"),
        ({"batch": 2}, "batch must be a Mapping"),
        ({"batch": {"gradient_accumulation_steps": 0}}, "must be from 1"),
        (
            {"mixed_precision": {"loss_scaler": amp.DynamicLossScaler()}},
            "needs mixed_precision.enabled",
        ),
        ({"distributed": {"world_rank": 1}}, "world_rank must be from 0 to 0"),
        (
            {"distributed": {"deepspeed_zero_optimization": {"stage": 2}}},
            "stage must be from 0 to 1",
        ),
        ({"device": {"id": "tpu"}}, "device.id must be"),
        ({"utils": {"frozen_weights": ["0.weights"]}}, "did you mean '0.weight'"),
        ({"config": optim.SGDConfig([{"params": ["1.bias"]}])}, "no parameter '1.bias'"),
    ],
)
def test_a_bad_option_is_named_before_the_model_is_touched(options, message):
    model = network()
    with pytest.raises(ValueError, match=message):
        trainer_of(model, **options)
    assert all(p.is_cpu and p.requires_grad for p in model.parameters())


def test_the_options_have_defaults_and_torchruns(monkeypatch):
    options = ORTTrainerOptions()
    assert (options.device.id, options.lr_scheduler, options.utils.frozen_weights) == (
        "ort",
        None,
        [],
    )
    assert (
        options.distributed.world_size,
        options.distributed.deepspeed_zero_optimization.stage,
    ) == (1, 0)
    for name, value in {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    ranks = ORTTrainerOptions({}).distributed
    assert (ranks.world_rank, ranks.world_size, ranks.local_rank) == (3, 4, 1)


def test_objects_that_were_stored_under_their_old_modules_open():
    """f689e51 had these classes directly in torch_ort.training, and wrote the file."""
    stored = torch.load(Path(__file__).parents[1] / "data/flat_modules.pt", weights_only=False)
    options, info = stored["options"], stored["info"]
    assert type(options) is torch_ort.training.ORTTrainerOptions
    assert (options.batch.gradient_accumulation_steps, options.utils.grad_norm_clip) == (3, False)
    assert type(info) is torch_ort.training.TrainStepInfo
    assert (info.step, info.optimizer_config.lr) == (7, 0.25)
    assert stored["configuration"].initializer_names == ["w"]
    assert stored["graph_info"].initializer_grad_names_to_train == ["w_grad"]
