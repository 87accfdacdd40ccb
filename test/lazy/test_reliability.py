"""Threads, forks and signals. tools/soak has the checks that take long."""

from concurrent.futures import ThreadPoolExecutor

import torch
from support import count, run_python
from torch.testing import assert_close


def test_eight_threads_compute_at_once_on_shared_tensors(device):
    def run(device, threads):
        weight = start.to(device).requires_grad_()
        total, rows = torch.zeros(8, device=device), torch.zeros(8, 8, device=device)

        def work(number):
            results = []
            for step in range(40):
                x = torch.full((8,), number + step / 40, device=device)
                [gradient] = torch.autograd.grad((weight @ x).tanh().sum(), weight)
                total.add_(x.floor())
                rows[number].add_(1)
                results.append(gradient.cpu() if step % (number + 3) == 0 else gradient)
            return torch.stack([each.cpu() for each in results])

        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, range(8))), total.cpu(), rows.cpu()

    start = torch.randn(8, 8) / 8
    assert_close(run(device, 8), run("cpu", 1))
    assert count("fallbacks") == {}


def test_a_fork_may_use_the_device_only_if_its_parent_had_not():
    program = """
        import os, signal, torch, torch_ort.eager

        def in_a_fork():
            if os.fork() == 0:
                signal.alarm(120)
                torch.manual_seed(0)
                try:
                    print(torch.ones(2, device="ort").sum().item(), flush=True)
                except RuntimeError as error:
                    print("'spawn'" in str(error), torch.ones(2).sum().item(), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0

        in_a_fork()
        x = torch.ones(3, device="ort")
        x.sum().item()
        pending = x * 2
        in_a_fork()
        print(pending.sum().item())
    """
    assert run_python(program, TORCH_ORT_EXECUTOR="cpu") == "2.0\nTrue 2.0\n6.0\n"


def test_ctrl_c_during_a_graph_interrupts_the_program_and_loses_nothing():
    program = """
        import os, signal, threading, torch, torch_ort.eager
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x, steps = torch.eye(512).to("ort"), torch.zeros((), device="ort")
        y, done = x, 0

        def interrupt():
            while torch_ort.stats()["graphs_run"] < 2:
                pass
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        try:
            while True:
                for _ in range(20):
                    y = y @ x
                steps += 1
                y.cpu()
        except KeyboardInterrupt:
            print(steps.item() >= 1, y.sum().item(), (y + 1).trace().item())
    """
    assert run_python(program) == "True 512.0 1024.0\n"


def test_a_process_exits_with_work_pending(executor):
    program = """
        import atexit, torch, torch_ort.eager
        weight = torch.ones(8, 8, device="ort", requires_grad=True)
        (weight @ weight).sum().backward()
        weight.grad.cpu()
        atexit.register(lambda: print((weight + 1).sum().item()))
        bad = weight[torch.tensor([99]).to("ort")]
        torch.pending = [weight * step for step in range(50)]
    """
    assert run_python(program, TORCH_ORT_EXECUTOR=executor) == "128.0\n"


def test_kernels_are_kept_apart_by_architecture(tmp_path):
    program = """
        import torch, torch_ort.eager
        for index, architecture in enumerate(["sm_80", "sm_90"]):
            torch_ort.set_device(index, "cuda-host", {"nvrtc": architecture})
            assert torch.ones(4).to(index).exp().sum() > 10
        print(torch_ort.stats()["kernels_compiled"])
    """
    assert run_python(program, TORCH_ORT_CACHE_DIR=str(tmp_path)) == "1\n"
    headers = sorted(path.read_text().partition("\n")[0] for path in tmp_path.glob("*/*.cu"))
    assert [x.split()[-1] for x in headers if "NVRTC" in x] == ['"sm_80"', '"sm_90"']
    assert len(headers) == 3
