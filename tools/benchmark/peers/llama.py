"""llama.cpp, on a GGUF file that is written from a Transformers Llama."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

from benchmark.cache import cached, fingerprint
from benchmark.generation import CONTEXT_TOKENS, TextGenerator
from benchmark.precisions import Precision

FILE_TYPES = {
    "bfloat16": llama_cpp.LLAMA_FTYPE_MOSTLY_BF16,
    "int8": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "int4": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}


def _interleaved(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """Transformers rotates the two halves of a head, and llama.cpp rotates neighboring pairs."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def _write_gguf(model: Any, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")  # it is given tokens
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in model.named_parameters():
        if count := heads.get(name.split(".")[-2]):
            weight = _interleaved(weight, count)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(source: Path, target: Path, precision: Precision) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = FILE_TYPES[precision]
    settings.pure = True  # or the output layer would keep more bits than ours does
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not convert {source} to {precision}")


def _file_for(model: Any, precision: Precision) -> Path:
    key = fingerprint(model.parameters()), model.config.to_json_string()
    plain = cached("float32.gguf", lambda path: _write_gguf(model, path), ["gguf"], *key)
    if precision == "float32":
        return plain
    name = f"{precision}.gguf"
    return cached(name, lambda path: _quantize(plain, path, precision), ["llama-cpp-python"], plain)


class LlamaGenerator(TextGenerator):
    def __init__(self, model: Any, precision: Precision) -> None:
        # Its default cache and its flash attention round to float16.
        is_narrow = precision != "float32"
        cache = None if is_narrow else llama_cpp.GGML_TYPE_F32
        self._llama = llama_cpp.Llama(
            str(_file_for(model, precision)),
            n_ctx=CONTEXT_TOKENS,
            n_threads=torch.get_num_threads(),
            n_threads_batch=torch.get_num_threads(),
            flash_attn=is_narrow,
            type_k=cache,
            type_v=cache,
            verbose=False,
        )
        self._vocabulary = model.config.vocab_size

    def _feed(self, tokens: Sequence[int]) -> Any:
        """The logits after the last token, in memory that the next call overwrites."""
        self._llama.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self._llama.ctx, -1)
        return np.ctypeslib.as_array(logits, [self._vocabulary])

    def generate(self, prompt: Sequence[int], cached: int, count: int) -> torch.Tensor:
        self._llama.n_tokens = cached
        tokens = [int(self._feed(prompt[cached:]).argmax())]
        while len(tokens) < count:
            tokens.append(int(self._feed(tokens[-1:]).argmax()))
        return torch.tensor(tokens)

    def logits(self, prompt: Sequence[int], cached: int, reply: Sequence[int]) -> torch.Tensor:
        self._llama.n_tokens = cached
        feeds = [prompt[cached:], *([token] for token in reply[:-1])]
        return torch.stack([torch.tensor(self._feed(tokens)) for tokens in feeds])
