"""A sample of tools/export-zoo."""

import pytest
import torch
from export_zoo import architectures, entries
from export_zoo.subject import Subject
from export_zoo.trial import try_subjects


@pytest.mark.parametrize("name", ["gpt2", "t5", "mixtral", "whisper", "yolos", "efficientnet_gn"])
def test_an_architecture(name, path):
    outcome = try_subjects(architectures.subjects_of(name), "torch_ort", path)
    assert outcome.verdict == "right", outcome.detail


@pytest.mark.parametrize(
    "name",
    [
        *("as_strided", "copysign", "diagonal_scatter", "fft.irfft2", "index_put", "linalg.det"),
        *("nn.functional.conv_transpose2d", "nn.functional.grid_sample", "nonzero", "unfold"),
        *("nn.functional.interpolate.bicubic", "_upsample_bilinear2d_aa", "unique"),
        *("_batch_norm_with_update", "dist", "isinf", "ldexp", "logdet", "narrow_copy", "signbit"),
        *("nn.functional.bilinear", "empty_strided", "resize_as_", "unbind_copy"),
        *("signal.windows.blackman", "signal.windows.hann"),
    ],
)
def test_an_entry(name, path):
    outcome = try_subjects(entries.subjects_of(name), "torch_ort", path)
    assert outcome.verdict == "right", outcome.detail


def test_a_model_that_is_wrong_at_another_size_is_caught(path):
    def two_faced(x):
        return x + (not torch.compiler.is_exporting() and len(x) == 3)

    subject = Subject(two_faced, [((torch.ones(n),), {}) for n in (2, 3)], {0: {0: "n"}})
    assert try_subjects([subject], "torch_ort", path).verdict == "wrong"
