"""PyTorch's tests that pass on the CPU and fail on the device, by cause.

Each pattern is for `file::Class.method`. A test that matches one and passes is a failure.
"""

import fnmatch

KNOWN_FAILURES = {
    "The test assumes CUDA or the CPU.": """
        nn/test_convolution::*.test_conv_backend_slow*
        nn/test_dropout::*.test_Dropout[13]d_ort*
        nn/test_multihead_attention::*.test_multihead_self_attn_two_masks_fast_path_mock_ort
        test_binary_ufuncs::*.test_fmod_remainder_by_zero_integral_ort_*
        test_nn::*.test_TransformerEncoderLayer_empty_ort
        test_nn::*.test_upsamplingBiMode2d_nonsupported_dtypes_*_mode_bi*_uint8_ort_uint8
        test_sort_and_select::*.test_stable_sort_against_numpy_ort_*
        test_tensor_creation_ops::*.test_randperm_ort
        test_torch::*.test_broadcast_fn_map*
        test_torch::*.test_complex_half_experimental_warning_ort
        test_torch::*.test_grad_scaler_deprecated_warning_ort
        test_torch::*.test_grad_scaling_state_dict_ort
        test_torch::*.test_tensor_storage_type_ort_*
    """,
    "The error comes at the read.": """
        nn/test_embedding::*.test_embedding_bag_out_of_bounds_idx_*
        test_indexing::*.test_advancedindex_ort_float64
        test_indexing::*.test_trivial_fancy_out_of_bounds_ort
        test_nn::*.test_one_hot_ort
        test_tensor_creation_ops::*.test_normal_std_error_ort
        test_torch::*.test_masked_scatter_ort_*float*
        test_torch::*.test_masked_scatter_ort_*int*
    """,
    "A slice of a storage is a raw pointer, and the device's lead to no memory.": """
        test_torch::*.test_storage_ort_*
    """,
    "The device rounds a half type once, where the test's reference rounds at each term.": """
        nn/test_embedding::*.test_EmbeddingBag_per_sample_weights_and_new_offsets_ort_*_bfloat16
        test_torch::*.test_index_reduce_reduce_mean_ort_*float16
        test_torch::*.test_index_reduce_reduce_prod_ort_float16
    """,
    "The test wants the same bits twice, and an op's last bits depend on its graph.": """
        test_modules::*.test_gradgrad_nn_MultiheadAttention_*_ort_float64
    """,
    "A result or a gradient has other strides than on the CPU.": """
        test_modules::*.test_memory_format_nn_GroupNorm_ort_*
        test_modules::*.test_memory_format_nn_LSTM_train_mode_ort_float[36]*
        test_modules::*.test_memory_format_nn_Re*Pad3d_ort_*
    """,
    "The device has no quantized or compressed sparse tensors.": """
        test_ops::*.test_errors_sparse_mul_layout[0-3]_ort
        test_shape_ops::*.test_flip_ort_float32
        test_view_ops::*.test_flatten_ort
        test_view_ops::*.test_ravel_ort
    """,
}


def cause_of(test: str) -> str | None:
    for cause, patterns in KNOWN_FAILURES.items():
        if any(fnmatch.fnmatchcase(test, pattern) for pattern in patterns.split()):
            return cause
    return None
