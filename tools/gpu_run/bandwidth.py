"""How fast the kernel of add_div_argmax reads, against how fast a plain copy moves memory."""

from collections.abc import Callable, Iterator

import torch
from benchmark.contenders import Machine
from benchmark.timing import median_seconds


def bandwidths(machine: Machine) -> Iterator[tuple[float, float]]:
    """In bytes per second."""
    import torch_ort.eager

    torch_ort.set_device(0, machine.executor)
    shape, repeats = ((16384, 8192), 50) if machine.size == "full" else ((32, 512), 2)
    source = torch.rand(shape, device=machine.native) + 0.5
    target = torch.empty_like(source)
    a, b, c = (source.roll(shift, 1).to("ort") for shift in range(3))

    def fused() -> object:
        result = ((a + b) / c).argmax(-1)
        torch.ops.torch_ort.flush(0)  # launches it without waiting
        return result

    def bytes_per_second(work: Callable[[], object], moved: int) -> float:
        def lap() -> None:
            for _ in range(repeats):
                work()
            torch.accelerator.synchronize()

        lap()
        return moved * repeats / median_seconds(lap, 5)

    reading = bytes_per_second(fused, 3 * source.nbytes)
    yield reading, bytes_per_second(lambda: target.copy_(source), 2 * source.nbytes)
