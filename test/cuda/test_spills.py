"""The machine code of the kernels of decoding, and of each special schedule."""

import subprocess

import pytest
from benchmark.plans import resource_use
from support import run_python
from triton import knobs

DECODE = """
    import torch, torch.nn.functional as F, transformers as hf, torch_ort.eager
    torch_ort.set_device(0, "cuda-host", {"nvrtc": "%s"})
    torch.set_grad_enabled(False)
    def random(*shape, dtype=torch.bfloat16):
        return torch.randint(8, shape).to("ort", dtype)

    config = hf.LlamaConfig(
        hidden_size=1024, intermediate_size=4096, num_attention_heads=8, num_key_value_heads=2,
        num_hidden_layers=1, vocab_size=64,
    )
    model = hf.LlamaForCausalLM(config).to("ort", torch.bfloat16).eval()
    cache = hf.DynamicCache()
    for tokens in (4, 1, 1):
        model(random(1, tokens, dtype=torch.int64), past_key_values=cache).logits.cpu()

    long = random(1, 1, 4200, 16)
    F.scaled_dot_product_attention(random(1, 2, 1, 16), long, long, enable_gqa=True).cpu()
    x = random(67, 1001)
    x.log_softmax(1).cpu(), (x * x[:, :1]).cpu(), x.T.contiguous().cpu(), x.argmax().cpu()
    x, scale = random(2, 4096), random(4096)
    F.layer_norm(x + F.dropout(x), scale.shape, scale, scale).cpu()
    x = random(8, 1024)
    torch._weight_int8pack_mm(x, random(512, 1024, dtype=torch.int8), random(512)).cpu()
    packed = torch._convert_weight_to_int4pack(random(64, 512, dtype=torch.uint8), 8)
    torch._weight_int4pack_mm(x[:1], packed, 32, random(32, 64, 2)).cpu()
    ends = torch.tensor([0, 1, 1, 2]).int().to("ort")
    torch._grouped_mm(x[:2], random(4, 64, 1024).mT, ends).cpu()
    print(torch_ort.stats()["fallbacks"])
"""


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_no_kernel_spills(architecture, tmp_path):
    assert run_python(DECODE % architecture, TORCH_ORT_CACHE_DIR=str(tmp_path)).strip() == "{}"
    kernels = resource_use(tmp_path)
    assert len(kernels) > 20
    for source, _, stack in kernels:
        # CUDA's sine and cosine keep a table on the stack, for very large arguments.
        assert stack <= (32 if "sinf(v" in source or "cosf(v" in source else 0), source
    sources = (x for x in tmp_path.rglob("*.cu") if x.read_text().startswith("// NVRTC"))
    command = [knobs.nvidia.cuobjdump.path, "-sass"]
    code = b"".join(subprocess.check_output([*command, x.with_suffix(".bin")]) for x in sources)
    assert b"F2FP.BF16" in code and b"F2F.BF16" not in code
