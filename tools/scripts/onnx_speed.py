"""Times all-MiniLM-L6-v2 on "ort" against a stock ONNX Runtime session, in alternating laps."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import torch_ort.eager

SHAPES = (1, 16), (1, 128), (8, 128)
WARM_UPS = 6  # the fourth run freezes the weights


def seconds(work: Callable[[], Any]) -> float:
    """Processor time leaves out other programs, but would count the spinning of idle threads."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    work()
    return clock() - start


def inputs_of(shape: tuple[int, int]) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 9000, shape)
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def ask(session: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


@torch.no_grad()
def call(module: Any, inputs: dict[str, torch.Tensor]) -> Any:
    return module(**{name: x.to("ort") for name, x in inputs.items()}).cpu()


def race(name: str, theirs: Callable[[], Any], ours: Callable[[], Any], laps: int) -> None:
    pairs = [(seconds(theirs), seconds(ours)) for _ in range(laps)]
    times = [f"{1000 * statistics.median(each):.1f}" for each in zip(*pairs, strict=True)]
    low, ratio, high = statistics.quantiles([a / b for a, b in pairs], n=4)
    print(f"| {name} | {' | '.join(times)} | {ratio:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", default="onnx/model.onnx", help="in Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--compile", action="store_true", help='with backend="ort"')
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--laps", type=int, default=20)
    options = parser.parse_args()
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", options.file)
    torch.set_num_threads(options.threads)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads

    def open_session() -> Any:
        return onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])

    def load() -> Any:
        module = torch_ort.load_onnx(path).eval().to("ort")
        torch.ort.synchronize()  # type: ignore[attr-defined]
        return module

    print("| work | session, ms | module, ms | speed (quartiles) |\n| --- | --- | --- | --- |")
    race("loading", open_session, load, options.laps)
    first = inputs_of(SHAPES[0])
    name = "loading, and a first answer"
    race(name, lambda: ask(open_session(), first), lambda: call(load(), first), options.laps)
    session, module = open_session(), load()
    if options.compile:
        module = torch.compile(module, backend="ort")
    for shape in SHAPES:
        inputs = inputs_of(shape)
        theirs, ours = partial(ask, session, inputs), partial(call, module, inputs)
        for _ in range(WARM_UPS):
            difference = (ours() - theirs()).abs().max()
        name = f"{shape[0]} × {shape[1]} tokens, at most {difference:.0e} apart"  # noqa: RUF001
        race(name, theirs, ours, options.laps)
    assert not torch_ort.stats()["fallbacks"]


if __name__ == "__main__":
    main()
