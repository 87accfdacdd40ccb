"""The trainer's optimizers, schedules and loss scaler, against their formulas in float64."""

import math

import numpy as np
import pytest
import torch
from support import count
from torch.testing import assert_close

from torch_ort.training import ORTTrainer, TrainStepInfo, amp, optim

AFTER = optim.AdamConfig.DecayMode.AFTER_WEIGHT_UPDATE
DESCRIPTION = {"inputs": [("g", [3, 5])], "outputs": [("loss", [], True)]}


class Slopes(torch.nn.Module):
    """Its input is its gradient."""

    def __init__(self, start):
        super().__init__()
        self.a, self.b, self.c = (torch.nn.Parameter(row.clone()) for row in start)

    def forward(self, g):
        return (torch.stack([self.a, self.b, self.c]) * g).sum()


def reference_update(kind, s, w, g, state, t):
    if kind is optim.SGDConfig:
        return w - s["lr"] * g
    m = state["m"] = s["alpha"] * state.get("m", 0) + (1 - s["alpha"]) * g
    v = state["v"] = s["beta"] * state.get("v", 0) + (1 - s["beta"]) * g * g
    a, b = (1 - s["alpha"] ** t, 1 - s["beta"] ** t) if s["do_bias_correction"] else (1, 1)
    if s.get("weight_decay_mode") == AFTER:
        w = w - s["lr"] * math.sqrt(b) / a * m / (np.sqrt(v) + s["epsilon"])
        return w - s["lr"] * s["lambda_coef"] * w
    d = m / a / (np.sqrt(v / b) + s["epsilon"]) + s["lambda_coef"] * w
    norms = np.linalg.norm(w), np.linalg.norm(d)
    if kind is optim.LambConfig and all(norms):
        d = d * np.clip(norms[0] / norms[1], s["ratio_min"], s["ratio_max"])
    return w - s["lr"] * d


MOMENTS = {"alpha": 0.8, "beta": 0.9, "lambda_coef": 0.3, "epsilon": 0.05}
CASES = {
    "sgd": (optim.SGDConfig, {}, {"lr": 0.3}),
    "adamw": (optim.AdamConfig, MOMENTS, {"lr": 0.02, "lambda_coef": 0.0, "max_norm_clip": 3.0}),
    "adam uncorrected": (optim.AdamConfig, {**MOMENTS, "do_bias_correction": False}, {}),
    "adam after": (optim.AdamConfig, {**MOMENTS, "weight_decay_mode": AFTER}, {"alpha": 0.5}),
    "adam mixed": (optim.AdamConfig, MOMENTS, {"weight_decay_mode": AFTER}),
    "lamb": (optim.LambConfig, {}, {"lr": 0.02}),
    "lamb bounded": (
        optim.LambConfig,
        {**MOMENTS, "do_bias_correction": True, "ratio_min": 1.5},
        {"ratio_min": 0.1, "ratio_max": 0.5},
    ),
}


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_an_optimizer_follows_its_formula(case, clips, device):
    kind, settings, of_b = CASES[case]
    config = kind([{"params": ["b"], **of_b}], lr=0.1, **settings)
    start = torch.randn(3, 5) * torch.tensor([[1], [1], [0]])
    options = {"device": {"id": str(device)}, "utils": {"grad_norm_clip": clips}}
    trainer = ORTTrainer(Slopes(start), DESCRIPTION, config, options=options)
    expected, states = start.double().numpy(), [{}, {}, {}]
    for step in range(1, 7):
        g = torch.randn(3, 5) * (0.1 if step % 2 else 2)
        trainer.train_step(g)
        for row, s in enumerate([config.defaults, config.defaults | of_b, config.defaults]):
            factor = min(1, s.get("max_norm_clip", 1) / g.double().norm().item()) if clips else 1
            expected[row] = reference_update(
                kind, s, expected[row], factor * g[row].double().numpy(), states[row], step
            )
    actual = torch.stack(list(trainer.state_dict(pytorch_format=True).values()))
    assert_close(actual, torch.from_numpy(expected).float())
    assert count("fallbacks") == {}


WARM = [0, 0.2, 0.4, 0.6, 0.8, 1]
SCHEDULES = {
    "constant": (lambda: optim.ConstantWarmupLRScheduler(10, 0.5), [1] * 6),
    "linear": (lambda: optim.LinearWarmupLRScheduler(10, 0.5), [0.8, 0.6, 0.4, 0.2, 0, 0]),
    "cosine": (
        lambda: optim.CosineWarmupLRScheduler(10, warmup=0.5),
        [0.9045, 0.6545, 0.3455, 0.0955, 0, 0.0955],
    ),
    "cycles": (lambda: optim.CosineWarmupLRScheduler(10, 1.25, 0.5), [0.5, 0, 0.5, 1, 0.5, 0]),
    "poly": (
        lambda: optim.PolyWarmupLRScheduler(10, 0.5, 2, 0.5),
        [0.82, 0.68, 0.58, 0.52, 0.5, 0.5],
    ),
}


def rates_used(scheduler, config, steps):
    options = {"lr_scheduler": scheduler, "utils": {"grad_norm_clip": False}}
    model = Slopes(torch.zeros(3, 5, dtype=torch.float64))
    trainer = ORTTrainer(model, DESCRIPTION, config, options=options)
    for _ in range(steps):
        before = model.a[0].item(), model.b[0].item()
        trainer.train_step(torch.ones(3, 5))
        yield before[0] - model.a[0].item(), before[1] - model.b[0].item()


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_follows_its_formula(name):
    make, later = SCHEDULES[name]
    scheduler, config = make(), optim.SGDConfig(lr=1)
    for (rate, _), expected in zip(rates_used(scheduler, config, 12), WARM + later, strict=True):
        assert rate == pytest.approx(expected, abs=1e-4)
        assert scheduler.get_last_lr() == [pytest.approx(rate)]
    assert config.lr == 1


class Halving(optim._LRScheduler):
    def get_lr(self, info):
        return [info.optimizer_config.lr / 2**info.optimization_step]


@pytest.mark.parametrize(
    ("scheduler", "shares"),
    [(Halving(), [1, 0.5, 0.25]), (optim.LinearWarmupLRScheduler(4, 0), [1, 0.75, 0.5])],
)
def test_a_schedule_scales_each_groups_own_rate(scheduler, shares):
    config = optim.SGDConfig([{"params": ["b"], "lr": 8.0}], lr=2.0)
    assert list(rates_used(scheduler, config, 3)) == [(2 * x, 8 * x) for x in shares]


def test_the_scaler_doubles_and_halves_within_its_bounds():
    scaler = amp.DynamicLossScaler(
        loss_scale=4, up_scale_window=2, min_loss_scale=2, max_loss_scale=16
    )
    outcomes = "++++++-+-+---++"
    scales = [scaler.update(TrainStepInfo(optim.SGDConfig(), x == "+")) for x in outcomes]
    assert scales == [4, 8, 8, 16, 16, 16, 8, 8, 4, 4, 2, 2, 2, 2, 4]
    scaler.update(TrainStepInfo(optim.SGDConfig(), False))
    scaler.update(TrainStepInfo(optim.SGDConfig()))
    scaler.reset()
    assert scaler.update(TrainStepInfo(optim.SGDConfig())) == 4
    assert amp.DynamicLossScaler(False).update(TrainStepInfo(optim.SGDConfig(), False)) == 2**16


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGDConfig(lr=-1), "lr must be from 0"),
        (lambda: optim.AdamConfig(alpha=1), "alpha must be from 0"),
        (lambda: optim.AdamConfig(lr=math.nan), "lr must be from 0"),
        (lambda: optim.AdamConfig(weight_decay_mode="after"), "must be a DecayMode"),
        (lambda: optim.AdamConfig([{"params": ["a"], "lamda_coef": 0}]), "mean 'lambda_coef'"),
        (lambda: optim.AdamConfig([{"params": "a"}]), "list of names"),
        (lambda: optim.AdamConfig([{"params": ["a"]}, {"params": ["a"]}]), "'a' twice"),
        (lambda: optim.LambConfig(ratio_min=2, ratio_max=1), "ratio_max must be from 2"),
        (lambda: optim.LinearWarmupLRScheduler(0), "total_steps"),
        (lambda: optim.LinearWarmupLRScheduler(10, warmup=5), "warmup must be from 0 to 1"),
        (lambda: amp.DynamicLossScaler(loss_scale=0), "loss_scale"),
        (lambda: TrainStepInfo(optim.SGDConfig(), fetches="loss"), "list of names"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
