"""What importing changes, and what asking for the device does."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import run_python

pytestmark = pytest.mark.every_version

WITHOUT_THE_DEVICE = """
import multiprocessing, os, tempfile, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

def refuse():
    raise AssertionError("CUDA was asked for")

def train(_):
    x = torch.ones(2, requires_grad=True)
    x.sum().backward()
    return x.grad.tolist()

def kernels():
    keys = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1"
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return [has(op, key) for op in ("aten::mm", "aten::linear") for key in keys]

train(0)  # if tracing comes first, PyTorch itself starts a thread for a fake GPU
before = kernels(), torch.accelerator.current_accelerator()
torch.cuda.is_available, is_available = refuse, torch.cuda.is_available
import torch_ort
torch_ort.stats()
torch.cuda.is_available = is_available

model, x = torch.nn.Linear(2, 2), torch.ones(3, 2)
torch.compile(model, backend="ort")(x).sum().backward()
torch_ort.ORTModule(model)(x).sum().backward()
with tempfile.TemporaryDirectory() as folder:
    torch_ort.export(model, (x,), f"{folder}/model.onnx")
    torch_ort.load_onnx(f"{folder}/model.onnx")(x).sum().backward()

assert (kernels(), torch.accelerator.current_accelerator()) == before
assert not hasattr(torch, "ort") and torch.autograd.is_multithreading_enabled()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(train, [0]))
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(fully_shard(torch.nn.Linear(2, 2)).weight.device)
dist.destroy_process_group()
torch.utils.rename_privateuse1_backend("other")
"""


def test_the_other_front_ends_leave_pytorch_as_it_was():
    printed = run_python(WITHOUT_THE_DEVICE, CUDA_VISIBLE_DEVICES="")
    assert printed.splitlines() == ["[[1.0, 1.0]]", "cpu"]


@pytest.mark.parametrize(
    "request_",
    [
        "import torch_ort.eager",
        "torch_ort.device()",
        "torch_ort.set_device(0, 'cpu')",
        "torch_ort.from_native(torch.ones(1))",
    ],
)
def test_asking_for_the_device_claims_it(request_):
    program = f"""
        import torch, torch_ort
        {request_}
        print(torch.accelerator.current_accelerator(), torch.ones(2, device="ort").sum().item())
    """
    assert run_python(program, CUDA_VISIBLE_DEVICES="").split() == ["ort", "2.0"]


def test_a_loaders_workers_differentiate_while_the_device_trains():
    program = """
        import torch, torch_ort.eager

        class Slopes(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, i):
                x = torch.tensor(i + 1.0, requires_grad=True)
                return torch.autograd.grad(x * x, x)[0]

        weight = torch.ones(1, device="ort", requires_grad=True)
        for epoch in range(2):
            for slopes in torch.utils.data.DataLoader(Slopes(), num_workers=1):
                (weight * slopes.to("ort")).sum().backward()
        print(weight.grad.item())
    """
    assert run_python(program, CUDA_VISIBLE_DEVICES="") == "12.0\n"


def test_backward_works_when_the_import_comes_after_a_first_backward():
    printed = run_python("""
        import torch
        torch.ones(1, requires_grad=True).sum().backward()
        import torch_ort.eager
        x = torch.ones(2, device="ort", requires_grad=True)
        (x * x).sum().backward()
        print(x.grad.tolist())
    """)
    assert printed == "[2.0, 2.0]\n"


def test_backward_runs_on_the_thread_that_calls_it(device):
    def train():
        threads = []
        x = torch.ones(2, device=device, requires_grad=True)
        x.register_hook(lambda _: threads.append(threading.get_ident()))
        (x * x).sum().backward()
        return threads == [threading.get_ident()]

    with ThreadPoolExecutor() as pool:
        assert pool.submit(train).result()
    assert train()


@pytest.mark.parametrize("roots", [1, 2])
def test_a_thread_may_differentiate_what_another_computed(device, roots):
    x = torch.ones(2, device=device, requires_grad=True)
    results = [(x * 2).cpu().to(device) * 3, (x * x).cpu()][:roots]
    gradients = [torch.ones_like(each) for each in results]
    with ThreadPoolExecutor() as pool:
        pool.submit(torch.autograd.backward, results, gradients).result()
    assert x.grad.tolist() == [4.0 + 2 * roots] * 2


def test_backward_works_with_multithreading_turned_on(device):
    x = torch.ones(2, device=device, requires_grad=True)
    with torch.autograd.set_multithreading_enabled(True):
        (x * x).sum().cpu().backward()
    assert x.grad.tolist() == [2, 2]
