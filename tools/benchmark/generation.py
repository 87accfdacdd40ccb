"""Greedy text generation, behind an interface that Transformers and llama.cpp both fit."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
import transformers as hf

CONTEXT_TOKENS = 256  # the tokens that a cache of fixed size has room for


class TextGenerator(abc.ABC):
    """In both methods, the first `cached` tokens of `prompt` are those of an earlier call, and
    their keys and values are reused."""

    @abc.abstractmethod
    def generate(self, prompt: Sequence[int], cached: int, count: int) -> torch.Tensor:
        """The next `count` tokens."""

    @abc.abstractmethod
    def logits(self, prompt: Sequence[int], cached: int, reply: Sequence[int]) -> torch.Tensor:
        """The logits before each token of `reply`, which is fed in place of the model's choice."""


class TransformersGenerator(TextGenerator):
    def __init__(self, model: Any, is_static: bool = False) -> None:
        self._model, self._is_static = model, is_static
        self._cache = self._new_cache()

    def _new_cache(self) -> Any:
        return (
            hf.StaticCache(self._model.config, CONTEXT_TOKENS)
            if self._is_static
            else hf.DynamicCache()
        )

    def _generate(self, prompt: Sequence[int], cached: int, count: int, **options: Any) -> Any:
        if not cached:
            self._cache = self._new_cache()
        elif surplus := int(self._cache.get_seq_length()) - cached:
            self._cache.crop(-surplus)
        ids = torch.tensor([prompt]).to(self._model.device)
        return self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=self._cache,
            do_sample=False,
            max_new_tokens=count,
            eos_token_id=None,
            **options,
        )

    def generate(self, prompt: Sequence[int], cached: int, count: int) -> torch.Tensor:
        tokens: torch.Tensor = self._generate(prompt, cached, count).cpu()
        return tokens[0, len(prompt) :]

    def logits(self, prompt: Sequence[int], cached: int, reply: Sequence[int]) -> torch.Tensor:
        output = self._generate(
            prompt,
            cached,
            len(reply),
            prefix_allowed_tokens_fn=lambda _, ids: [reply[len(ids) - len(prompt)]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat([each.cpu() for each in output.logits])
