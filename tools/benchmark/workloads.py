"""What a workload is, and the workloads with random weights, which need no download.

Inference inputs change from call to call.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn

from benchmark.precisions import FLOATS, Precision

T = TypeVar("T")
Wrap = Callable[[Any], Any]
Inputs = Sequence[torch.Tensor]
# For the tests and cuda-host, for a CPU with two cores, and for a GPU.
Size = Literal["tiny", "small", "full"]

TINY_VOCABULARY = 500


@dataclass(frozen=True)
class Setup:
    device: str | torch.device
    size: Size
    wrap: Wrap = lambda model: model  # is given the model, once that is on the device
    half: bool = False  # bfloat16 weights in inference, and autocast in training

    def pick(self, tiny: T, small: T, full: T) -> T:
        return {"tiny": tiny, "small": small, "full": full}[self.size]

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.half else torch.float32

    def autocast(self) -> torch.autocast:
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, enabled=self.half)

    def tokens(self, *shape: int) -> torch.Tensor:
        ids = torch.randint(1000, 20000, shape)
        return ids % TINY_VOCABULARY if self.size == "tiny" else ids


@dataclass(frozen=True)
class Step:
    run: Callable[[], torch.Tensor]  # gives the answer, or in training the loss
    # In a workload of new sizes, makes the next steps go through the same sizes again.
    restart: Callable[[], None] | None = None
    # In inference, gives the answer to fixed inputs, whatever steps have run before.
    answer: Callable[[], torch.Tensor] | None = None


def _restartable(run: Callable[[], torch.Tensor], restart: Callable[[], None]) -> Step:
    def answer() -> torch.Tensor:
        restart()
        return run()

    return Step(run, restart, answer)


def train_step(loss_of: Callable[[], Any], optimizer: torch.optim.Optimizer, setup: Setup) -> Step:
    def step() -> torch.Tensor:
        with setup.autocast():
            loss: torch.Tensor = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Step(step)


def _language_model_training(
    model: Any, shape: tuple[int, int], setup: Setup, **more: torch.Tensor
) -> Step:
    model = model.to(setup.device).train()
    ids = setup.tokens(*shape).to(setup.device)
    run = setup.wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    return train_step(lambda: run(input_ids=ids, labels=ids, **more).loss, optimizer, setup)


def _image_training(model: Any, setup: Setup) -> Step:
    batch, side = setup.pick((4, 32), (8, 64), (64, 224))
    model = model.to(setup.device, memory_format=torch.channels_last).train()
    images = torch.randn(batch, 3, side, side).to(setup.device, memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,)).to(setup.device)
    run = setup.wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return train_step(lambda: F.cross_entropy(run(images), labels), optimizer, setup)


def inference_step(
    model: Any, examples: Sequence[Inputs], setup: Setup, pick: Wrap = lambda x: x
) -> Step:
    """Each step takes the next of the examples."""
    run = setup.wrap(model.to(setup.device, setup.dtype).eval())
    moved = [
        [x.to(setup.device, setup.dtype if x.is_floating_point() else None) for x in inputs]
        for inputs in examples
    ]
    turns = itertools.cycle(moved)

    @torch.no_grad()
    def call(inputs: Inputs) -> torch.Tensor:
        answer: torch.Tensor = pick(run(*inputs))
        return answer.cpu()

    return Step(lambda: call(next(turns)), answer=lambda: torch.cat(list(map(call, moved))))


def _inference(model: Any, example: torch.Tensor, setup: Setup, pick: Wrap = lambda x: x) -> Step:
    # Shifting an image hardly changes the answer of a network that pools.
    scales = (1.0, 1.25, 1.5, 1.75) if example.is_floating_point() else (1, 1, 1, 1)
    examples = [[example.roll(i, -1) * scale] for i, scale in enumerate(scales)]
    return inference_step(model, examples, setup, pick)


def _widths(hidden: int, inner: int, heads: int) -> dict[str, int]:
    return {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}


def _bert_config(setup: Setup, **small: int) -> Any:
    tiny = small | _widths(16, 32, 2) | {"vocab_size": TINY_VOCABULARY}
    return hf.BertConfig(**setup.pick(tiny, small, {}))


def _resnet(setup: Setup) -> Any:
    if setup.size != "tiny":
        return getattr(torchvision.models, "resnet18" if setup.size == "small" else "resnet50")()
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 1000)
    return model


def _efficientnet(setup: Setup, **settings: float) -> Any:
    if setup.size != "tiny":
        return torchvision.models.efficientnet_b0(**settings)
    block = torchvision.models.efficientnet.MBConvConfig
    blocks = [block(1, 3, 1, 8, 8, 1), block(4, 5, 2, 8, 16, 2)]
    return torchvision.models.EfficientNet(blocks, **{"dropout": 0.2} | settings)


def _images(setup: Setup, batch: int) -> torch.Tensor:
    side = setup.pick(32, 224, 224)
    return torch.randn(batch, 3, side, side)


def bert_train(setup: Setup) -> Step:
    model = hf.BertForMaskedLM(_bert_config(setup, num_hidden_layers=2))
    return _language_model_training(model, setup.pick((4, 64), (4, 64), (32, 128)), setup)


def bert_padded_train(setup: Setup) -> Step:
    """Flash attention takes no mask, so this needs another kernel."""
    model = hf.BertForMaskedLM(_bert_config(setup, num_hidden_layers=2))
    batch, length = setup.pick((4, 64), (4, 64), (16, 512))
    mask = torch.arange(length) < length - 7 * torch.arange(batch)[:, None]
    padding = mask.long().to(setup.device)
    return _language_model_training(model, (batch, length), setup, attention_mask=padding)


def gpt2_train(setup: Setup) -> Step:
    tiny = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": TINY_VOCABULARY}
    config = hf.GPT2Config(use_cache=False, **setup.pick(tiny, {"n_layer": 2}, {}))
    shape = setup.pick((2, 128), (2, 128), (8, 1024))
    return _language_model_training(hf.GPT2LMHeadModel(config), shape, setup)


def resnet_train(setup: Setup) -> Step:
    return _image_training(_resnet(setup), setup)


def efficientnet_train(setup: Setup) -> Step:
    """Depthwise convolutions and many batch norms."""
    return _image_training(_efficientnet(setup, dropout=0, stochastic_depth_prob=0), setup)


class _Forecaster(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(32, width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, 1)

    def forward(self, series: torch.Tensor) -> Any:
        return self.head(self.lstm(series)[0])


def lstm_train(setup: Setup) -> Step:
    """Eager PyTorch runs the whole sequence in one library call."""
    batch, length, width = setup.pick((4, 4, 16), (8, 32, 192), (64, 128, 1024))
    model = _Forecaster(width).to(setup.device)
    series, target = (torch.randn(batch, length, n).to(setup.device) for n in (32, 1))
    run, optimizer = setup.wrap(model), torch.optim.Adam(model.parameters(), 1e-4)
    return train_step(lambda: F.mse_loss(run(series), target), optimizer, setup)


def tabular_train(setup: Setup) -> Step:
    """Small tensors, so the time for each op is all that counts."""
    count, depth = setup.pick((16, 2), (128, 6), (128, 6))
    blocks = [(nn.Linear(64, 64), nn.LayerNorm(64), nn.SiLU()) for _ in range(depth)]
    model = nn.Sequential(*itertools.chain(*blocks), nn.Linear(64, 4)).to(setup.device)
    rows = torch.randn(count, 64).to(setup.device)
    labels = torch.randint(4, (count,)).to(setup.device)
    run, optimizer = setup.wrap(model), torch.optim.Adam(model.parameters(), 1e-4)
    return train_step(lambda: F.cross_entropy(run(rows), labels), optimizer, setup)


def bert_infer(setup: Setup) -> Step:
    model = hf.BertModel(_bert_config(setup, num_hidden_layers=6))
    return _inference(model, setup.tokens(1, 128), setup, lambda x: x.last_hidden_state)


def resnet_infer(setup: Setup) -> Step:
    return _inference(_resnet(setup), torch.randn(1, 3, 224, 224), setup)


def efficientnet_infer(setup: Setup) -> Step:
    """In training mode for one batch first, so that the batch norms let a signal through."""
    model, images = _efficientnet(setup), _images(setup, setup.pick(2, 2, 32))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model(images[:8])
    return _inference(model, images, setup)


def vit_infer(setup: Setup) -> Step:
    tiny = _widths(16, 32, 2) | {"num_hidden_layers": 2, "image_size": 32}
    model = hf.ViTModel(hf.ViTConfig(**setup.pick(tiny, _widths(192, 768, 3), {})))
    return _inference(model, _images(setup, setup.pick(2, 2, 64)), setup, lambda x: x.pooler_output)


def bert_ragged(setup: Setup) -> Step:
    """Padded batches, each one token longer than the last."""
    config = _bert_config(setup, **_widths(256, 1024, 4), num_hidden_layers=setup.pick(2, 12, 12))
    run = setup.wrap(hf.BertModel(config).to(setup.device, setup.dtype).eval())
    ids, lengths = setup.tokens(setup.pick(4, 4, 16), 512), itertools.count(24)

    @torch.no_grad()
    def step() -> torch.Tensor:
        length = next(lengths)
        mask = torch.arange(length) < length - torch.arange(len(ids))[:, None]
        batch = {"input_ids": ids[:, :length], "attention_mask": mask.long()}
        moved = {name: x.to(setup.device) for name, x in batch.items()}
        answer: torch.Tensor = run(**moved).pooler_output
        return answer.cpu()

    def restart() -> None:
        nonlocal lengths
        lengths = itertools.count(24)

    return _restartable(step, restart)


def llama_chat(setup: Setup, static_cache: bool = False) -> Step:
    """One conversation: each step reads 8 tokens and writes 16, so no cache length comes twice.

    Each token is chosen and read back, but a given one is fed, so rounding cannot change the text.
    """
    width, inner, heads, layers = setup.pick(
        (64, 64, 8, 2), (256, 768, 4, 30), (2048, 8192, 32, 16)
    )
    config = hf.LlamaConfig(
        **_widths(width, inner, heads),
        num_key_value_heads=heads // 4,
        num_hidden_layers=layers,
        vocab_size=setup.pick(TINY_VOCABULARY, 32000, 32000),
    )
    # Drawing a billion weights takes a CPU longer than the workload takes a GPU.
    with torch.device("cuda" if setup.size == "full" and torch.cuda.is_available() else "cpu"):
        model = hf.LlamaForCausalLM(config)
    run = setup.wrap(model.to(setup.device, setup.dtype).eval())
    longest = setup.pick(320, 1024, 1024)
    cache = hf.StaticCache(config, max_cache_len=longest) if static_cache else hf.DynamicCache()
    if static_cache:  # a cache that is made inside a compiled call keeps Inductor from CUDA graphs
        cache.early_initialization(1, heads // 4, width // heads, setup.dtype, setup.device)
    text, position = setup.tokens(1, longest), 0

    @torch.no_grad()
    def step() -> torch.Tensor:
        nonlocal position
        for count in (8, *[1] * setup.pick(3, 16, 16)):
            ids = text[:, position : position + count].clone().to(setup.device)
            position += count
            logits: torch.Tensor = run(input_ids=ids, past_key_values=cache, use_cache=True).logits
            logits = logits[:, -1]
            logits.argmax(-1).item()
        return logits.cpu()

    def restart() -> None:
        nonlocal cache, position
        position = 0
        if static_cache:
            cache.reset()
        else:
            cache = hf.DynamicCache()

    return _restartable(step, restart)


def add_div_argmax(setup: Setup) -> Step:
    """Memory-bound: three inputs read once is the floor. They are always float32."""
    shape = setup.pick((1024, 4096), (1024, 4096), (16384, 8192))
    a, b, c = (torch.rand(shape).add_(0.5).to(setup.device) for _ in range(3))
    run = setup.wrap(lambda a, b, c: ((a + b) / c).argmax(-1))
    orders = itertools.cycle([(a, b, c), (b, c, a), (c, a, b)])
    return Step(lambda: run(*next(orders)).cpu(), answer=lambda: run(a, b, c).cpu())


@dataclass(frozen=True)
class Workload:
    builder: Callable[[Setup], Step]
    group: Literal["pretrained", "inference", "training", None]  # the mean that it counts in
    gpu_gib: float  # a guess at what one contender's process takes, at full size
    # If its sizes are ever new, the steps in a lap. They grow, so all contenders take the same.
    new_steps: int = 0
    exports: bool = False  # a plain export has neither a backward pass nor a cache
    counts: bool = True  # in its group's mean; one that does not is there to decide an option
    compiles: bool = True  # Dynamo leaves nn.LSTM to eager PyTorch
    precisions: tuple[Precision, ...] = FLOATS  # random weights are not worth quantizing
    calibration: Callable[[], list[Inputs]] = list  # gives inputs for a static quantizer
    is_convolutional: bool = False  # which decides how it is optimized and quantized
    repeats_sizes: bool = True  # without which there is nothing for `jit` to replay
    generates: bool = False  # whether it calls the model's `generate`
    streams_weights: bool = False  # whether it multiplies single rows, so that memory bounds it

    @property
    def trains(self) -> bool:
        return self.group == "training"

    def build(self, setup: Setup) -> Step:
        torch.manual_seed(0)
        return self.builder(setup)


WORKLOADS = {
    "add_div_argmax": Workload(add_div_argmax, None, 3, exports=True),
    "bert_infer": Workload(bert_infer, "inference", 1, exports=True),
    "bert_ragged": Workload(
        bert_ragged, "inference", 1.5, new_steps=4, exports=True, repeats_sizes=False
    ),
    "vit_infer": Workload(vit_infer, "inference", 1.5, exports=True),
    "resnet_infer": Workload(resnet_infer, "inference", 1, exports=True, is_convolutional=True),
    "efficientnet_infer": Workload(
        efficientnet_infer, "inference", 1.5, exports=True, is_convolutional=True
    ),
    "llama_chat": Workload(llama_chat, "inference", 4, new_steps=1, repeats_sizes=False),
    "llama_chat_static": Workload(
        functools.partial(llama_chat, static_cache=True), "inference", 4, new_steps=1
    ),
    "bert_train": Workload(bert_train, "training", 5.5),
    "bert_padded_train": Workload(bert_padded_train, "training", 9, counts=False),
    "gpt2_train": Workload(gpt2_train, "training", 11),
    "resnet_train": Workload(resnet_train, "training", 4.5),
    "efficientnet_train": Workload(efficientnet_train, "training", 4.5),
    "lstm_train": Workload(lstm_train, "training", 2.5, compiles=False),
    "tabular_train": Workload(tabular_train, "training", 1),
}
