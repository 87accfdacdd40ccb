"""Times all-MiniLM-L6-v2 on "ort" against a stock ONNX Runtime session, in alternating laps."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from timing import seconds

import torch_ort.eager

SHAPES = (1, 16), (1, 128), (8, 128)
WARM_UPS = 6  # the fourth run freezes the weights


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

    @torch.no_grad()
    def run(inputs: dict[str, torch.Tensor]) -> Any:
        return module(**{name: x.to("ort") for name, x in inputs.items()}).cpu()

    print("| work | session, ms | module, ms | speed (quartiles) |\n| --- | --- | --- | --- |")
    race("loading", open_session, load, 5)
    session, module = open_session(), load()
    if options.compile:
        module = torch.compile(module, backend="ort")
    for shape in SHAPES:
        ids = torch.randint(1000, 9000, shape)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        theirs = functools.partial(session.run, None, {k: x.numpy() for k, x in inputs.items()})
        for _ in range(WARM_UPS):
            difference = (run(inputs) - torch.from_numpy(theirs()[0])).abs().max()
        name = f"{shape[0]} × {shape[1]} tokens, at most {difference:.0e} apart"  # noqa: RUF001
        race(name, theirs, functools.partial(run, inputs), options.laps)
    assert not torch_ort.stats()["fallbacks"]


if __name__ == "__main__":
    main()
