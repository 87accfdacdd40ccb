"""Times published ONNX files on "ort" against a stock ONNX Runtime session, in alternating laps."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

import torch_ort.eager

Shape = tuple[int, int]
Inputs = dict[str, Tensor]

WARM_UPS = 6  # the fourth run freezes the weights
# "Hello world." in each model's numbers for phonemes.
KOKORO_PHONEMES = 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 16
PIPER_PHONEMES = 20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17, 10, 3


def tokens(shape: Shape) -> Inputs:
    ids = torch.randint(1000, 9000, shape)
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def kokoro_text(shape: Shape) -> Inputs:
    """A seeded style vector stands in for a voice."""
    ids = [0, *itertools.islice(itertools.cycle(KOKORO_PHONEMES), shape[1] - 2), 0]
    style = 0.1 * torch.randn(1, 256, generator=torch.Generator().manual_seed(0))
    return {"input_ids": torch.tensor([ids]), "style": style, "speed": torch.ones(1)}


def piper_text(shape: Shape) -> Inputs:
    """The scales turn the model's noise off, so that two runs agree."""
    spaced = itertools.cycle(x for phoneme in PIPER_PHONEMES for x in (0, phoneme))
    ids = torch.tensor([[1, *itertools.islice(spaced, shape[1] - 2), 2]])
    return {"input": ids, "input_lengths": torch.tensor(shape[1:]), "scales": torch.eye(3)[1]}


class File(NamedTuple):
    repository: str
    path: str
    inputs: Callable[[Shape], Inputs]
    shapes: Sequence[Shape]

    def download(self) -> str:
        return hf_hub_download(self.repository, self.path)


MINILM, KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"
TEXTS, SENTENCES = ((1, 16), (1, 128), (8, 128)), ((1, 16), (1, 64))
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
FILES = {
    "minilm": File(MINILM, "onnx/model.onnx", tokens, TEXTS),
    "minilm-int8": File(MINILM, "onnx/model_quantized.onnx", tokens, TEXTS),
    "kokoro": File(KOKORO, "onnx/model.onnx", kokoro_text, SENTENCES),
    "kokoro-int8": File(KOKORO, "onnx/model_quantized.onnx", kokoro_text, SENTENCES),
    "piper": File("rhasspy/piper-voices", VOICE, piper_text, ((1, 32), (1, 128))),
}


def seconds(work: Callable[[], Any]) -> float:
    """Processor time leaves out other programs, but would count the spinning of idle threads."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    work()
    return clock() - start


def ask(session: Any, inputs: Inputs) -> Tensor:
    return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


@torch.no_grad()
def call(module: Any, device: str, inputs: Inputs) -> Any:
    return module(**{name: x.to(device) for name, x in inputs.items()}).cpu()


def distance(ours: Tensor, theirs: Tensor) -> str:
    if ours.shape != theirs.shape:
        return f"{ours.numel():,} results for {theirs.numel():,}"
    return f"at most {(ours - theirs).abs().max():.0e} apart"


def race(name: str, theirs: Callable[[], Any], ours: Callable[[], Any], laps: int) -> None:
    pairs = [(seconds(theirs), seconds(ours)) for _ in range(laps)]
    times = [f"{1000 * statistics.median(each):.1f}" for each in zip(*pairs, strict=True)]
    low, ratio, high = statistics.quantiles([a / b for a, b in pairs], n=4)
    print(f"| {name} | {' | '.join(times)} | {ratio:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


def measure(name: str, options: argparse.Namespace) -> None:
    file, device, laps = FILES[name], options.device, options.laps
    path, settings = file.download(), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads

    def open_session() -> Any:
        return onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])

    def load() -> Any:
        return torch_ort.load_onnx(path).eval().to(device)

    first = file.inputs(file.shapes[0])
    cold = lambda: ask(open_session(), first), lambda: call(load(), device, first)
    race(f"{name} | loading, and a first answer", *cold, laps)
    session, module = open_session(), load()
    if options.compile:
        module = torch.compile(module, backend="ort")
    for shape in file.shapes:
        inputs = file.inputs(shape)
        theirs, ours = partial(ask, session, inputs), partial(call, module, device, inputs)
        for _ in range(WARM_UPS):
            answer = ours()
        work = f"{shape[0]} × {shape[1]} tokens, {distance(answer, theirs())}"  # noqa: RUF001
        race(f"{name} | {work}", theirs, ours, laps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--device", default="ort", help="or cpu")
    parser.add_argument("--compile", action="store_true", help='with backend="ort"')
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--laps", type=int, default=8)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print("| file | work | session, ms | module, ms | speed (quartiles) |")
    print("| --- | --- | --- | --- | --- |")
    for name in options.file:
        measure(name, options)
    assert not torch_ort.stats()["fallbacks"]


if __name__ == "__main__":
    main()
