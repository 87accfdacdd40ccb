"""Tiny models with random weights. Each is called at the example's sizes, and at three others."""

import functools
from collections.abc import Callable
from typing import Any

import timm
import torch
import torchvision
import transformers
from torchvision.models import detection, segmentation

from export_zoo.subject import Subject

# The batch, a length, and a second one: of the past, or of the decoder's input.
SIZES = (2, 7, 5), (1, 1, 9), (3, 12, 4), (1, 6, 1)
VOCABULARY = 100
TOKENS = {0: "batch", 1: "length"}
_TINY = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size"), 32),
    **dict.fromkeys(("intermediate_size", "hidden_dim", "d_ff", "ffn_dim"), 64),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 64),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_heads", "n_head", "n_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv"), 8),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    **dict.fromkeys(("initializer_range", "init_std"), 0.2),
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": VOCABULARY,
}


def _stirred(model: torch.nn.Module) -> torch.nn.Module:
    """Biases of 0 and gains of 0 or 1 would hide mistakes."""
    for name, x in model.state_dict().items():
        if x.is_floating_point() and x.dim() == 1:
            x.add_(torch.rand_like(x) * 0.2 - 0.1 * ("var" not in name))
    return model.eval()


def _transformer(kind: str, task: str = "AutoModel", **settings: Any) -> Any:
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    tiny = {key: value for key, value in _TINY.items() if key in defaults}
    config = transformers.AutoConfig.for_model(kind, **tiny | settings)
    return _stirred(getattr(transformers, task).from_config(config))


def _tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(2, VOCABULARY, (batch, length))


def _mask(batch: int, length: int) -> torch.Tensor:
    """The last row is padded."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, 1 + length // 2 :] = batch == 1
    return mask


def _subject(model: Any, call: Callable[..., dict[str, Any]], axes: dict[str, Any]) -> Subject:
    with torch.no_grad():
        return Subject(model, [((), call(*sizes)) for sizes in SIZES], axes)


def encoder(kind: str, **settings: Any) -> Subject:
    return _subject(
        _transformer(kind, **settings),
        lambda b, n, _: {"input_ids": _tokens(b, n), "attention_mask": _mask(b, n)},
        {"input_ids": TOKENS, "attention_mask": TOKENS},
    )


def decoder(kind: str, **settings: Any) -> Subject:
    model = _transformer(kind, "AutoModelForCausalLM", **settings)

    def call(batch: int, length: int, past: int) -> dict[str, Any]:
        return {
            "input_ids": _tokens(batch, length),
            "attention_mask": _mask(batch, past + length),
            "past_key_values": model(_tokens(batch, past), use_cache=True).past_key_values,
        }

    axes = {"attention_mask": {0: "batch", 1: "total"}, "past_key_values": {0: "batch", 2: "past"}}
    return _subject(model, call, {"input_ids": TOKENS, **axes})


def translator(kind: str) -> Subject:
    return _subject(
        _transformer(kind, "AutoModelForSeq2SeqLM"),
        lambda b, n, m: {
            "input_ids": _tokens(b, n),
            "attention_mask": _mask(b, n),
            "decoder_input_ids": _tokens(b, m),
        },
        {
            "input_ids": TOKENS,
            "attention_mask": TOKENS,
            "decoder_input_ids": {0: "batch", 1: "target"},
        },
    )


def whisper() -> Subject:
    return _subject(
        _transformer("whisper", "AutoModelForSpeechSeq2Seq", max_source_positions=30),
        lambda b, n, _: {
            "input_features": torch.randn(b, 80, 60),
            "decoder_input_ids": _tokens(b, n),
        },
        {"input_features": {0: "batch"}, "decoder_input_ids": TOKENS},
    )


def listener(kind: str) -> Subject:
    front = {"conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]}
    return _subject(
        _transformer(kind, "AutoModelForCTC", num_conv_pos_embeddings=16, **front),
        lambda b, n, _: {"input_values": torch.randn(b, 400 + 37 * n)},
        {"input_values": {0: "batch", 1: "samples"}},
    )


def _images(model: Any, is_resizable: bool, side: int = 64, step: int = 32) -> Subject:
    growth = [(1, 2), (1, 1), (2, 1), (0, 3)] if is_resizable else [(0, 0)] * len(SIZES)
    calls = [
        ((torch.randn(batch, 3, side + step * taller, side + step * wider),), dict[str, Any]())
        for (batch, _, _), (taller, wider) in zip(SIZES, growth, strict=True)
    ]
    axes = {0: "batch", 2: "height", 3: "width"} if is_resizable else {0: "batch"}
    return Subject(model, calls, {0: axes})


def seer(kind: str, task: str, is_resizable: bool, **settings: Any) -> Subject:
    return _images(_transformer(kind, task, **settings), is_resizable)


def detr() -> Subject:
    stages = {"hidden_sizes": [8, 16, 32, 32], "depths": [1] * 4, "out_features": ["stage4"]}
    backbone = transformers.ResNetConfig(embedding_size=8, **stages)
    return seer(
        "detr", "AutoModelForObjectDetection", True, backbone_config=backbone, num_queries=5
    )


def classifier(name: str, **settings: Any) -> Subject:
    return _images(_stirred(torchvision.models.get_model(name, num_classes=10, **settings)), True)


def segmenter(name: str) -> Subject:
    return _images(_stirred(getattr(segmentation, name)(weights_backbone=None)), True)


def retinanet() -> Subject:
    stem = torchvision.models.resnet18()
    backbone = detection.backbone_utils._resnet_fpn_extractor(stem, 0, returned_layers=[2, 3, 4])
    anchors = detection.anchor_utils.AnchorGenerator(((16,), (32,), (64,), (128,)), ((1.0,),) * 4)
    model = detection.RetinaNet(
        backbone, 3, 64, 64, anchor_generator=anchors, detections_per_img=20
    )
    # As they start, all scores are so close that rounding would decide their order.
    torch.nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.2)
    return Subject(_stirred(model), [(([torch.rand(3, 64, 64)],), {}) for _ in range(2)])


def from_timm(name: str, is_resizable: bool, **settings: Any) -> Subject:
    return _images(_stirred(timm.create_model(name, num_classes=10, **settings)), is_resizable)


_P = functools.partial
_PATCHES = {"image_size": 64, "patch_size": 16}
_SMALL_VIT = {"img_size": 64, "depth": 2}
ARCHITECTURES: dict[str, dict[str, Callable[[], Subject]]] = {
    "encoders": {
        kind: _P(encoder, kind)
        for kind in (
            "bert",
            "roberta",
            "distilbert",
            "albert",
            "electra",
            "deberta-v2",
            "mpnet",
            "modernbert",
        )
    },
    "decoders with caches": {
        **{
            kind: _P(decoder, kind)
            for kind in (
                "gpt2",
                "llama",
                "mistral",
                "qwen2",
                "qwen3",
                "gemma2",
                "phi",
                "gpt_neox",
                "bloom",
            )
        },
        "opt": _P(decoder, "opt", word_embed_proj_dim=32),
    },
    "encoder-decoders": {kind: _P(translator, kind) for kind in ("t5", "bart", "marian")},
    "mixtures of experts": {kind: _P(decoder, kind) for kind in ("mixtral", "qwen3_moe", "olmoe")},
    "speech": {"whisper": whisper, **{kind: _P(listener, kind) for kind in ("wav2vec2", "hubert")}},
    "detection": {
        "detr": detr,
        "yolos": _P(seer, "yolos", "AutoModelForObjectDetection", True, image_size=[64, 64]),
        "retinanet": retinanet,
    },
    "segmentation": {
        "segformer": _P(
            seer,
            "segformer",
            "AutoModelForSemanticSegmentation",
            True,
            depths=[1] * 4,
            hidden_sizes=[8, 16, 16, 32],
            num_attention_heads=[1, 2, 2, 4],
            decoder_hidden_size=16,
        ),
        "lraspp": _P(segmenter, "lraspp_mobilenet_v3_large"),
        "deeplabv3": _P(segmenter, "deeplabv3_mobilenet_v3_large"),
    },
    "images": {
        "vit": _P(seer, "vit", "AutoModelForImageClassification", False, **_PATCHES),
        "dinov2": _P(seer, "dinov2", "AutoModel", True, **_PATCHES),
        "resnet18": _P(classifier, "resnet18"),
        "mobilenet_v2": _P(classifier, "mobilenet_v2", width_mult=0.5),
        "squeezenet": _P(classifier, "squeezenet1_1"),
        "shufflenet": _P(classifier, "shufflenet_v2_x0_5"),
        "convnext": _P(from_timm, "convnext_atto", True, depths=(1, 1, 1, 1)),
        "efficientnet": _P(from_timm, "test_efficientnet", True),
        "efficientnet_gn": _P(from_timm, "test_efficientnet_gn", True),
        "deit": _P(from_timm, "deit_tiny_distilled_patch16_224", False, **_SMALL_VIT),
        "swin": _P(
            from_timm,
            "swin_tiny_patch4_window7_224",
            False,
            img_size=64,
            window_size=4,
            embed_dim=24,
            depths=(2, 2),
            num_heads=(3, 6),
        ),
    },
}
BUILDERS = {name: build for family in ARCHITECTURES.values() for name, build in family.items()}


def subjects_of(name: str) -> list[Subject]:
    torch.manual_seed(0)
    return [BUILDERS[name]()]
