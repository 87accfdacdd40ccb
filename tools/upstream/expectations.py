"""PyTorch's tests that pass on the CPU and fail on the device, by cause.

Each pattern is for `file::Class.method`. A test that matches one and passes is a failure.
"""

import fnmatch

KNOWN_FAILURES = {
    "The test assumes CUDA or the CPU.": """
        nn/test_convolution::*.test_conv_backend_slow*
        nn/test_dropout::*.test_Dropout[13]d_ort*
        nn/test_multihead_attention::*.test_multihead_self_attn_two_masks_fast_path_mock_ort
        test_binary_ufuncs::*.test_complex_scalar_pow_tensor_ort_float16
        test_binary_ufuncs::*.test_pow_ort_float16
        test_binary_ufuncs::*.test_fmod_remainder_by_zero_integral_ort_*
        test_nn::*.test_TransformerEncoderLayer_empty_ort
        test_nn::*.test_upsamplingBiMode2d_nonsupported_dtypes_*_mode_bi*_uint8_ort_uint8
        test_ops::*.test_fake__native_batch_norm_legit_ort_float32
        test_ops::*.test_fake_autocast__native_batch_norm_legit_ort_float32
        test_ops::*.test_fake_autocast_pinverse_ort_float32
        test_ops::*.test_python_ref__refs_native_layer_norm_ort_*float16
        test_ops::*.test_python_ref_torch_fallback__refs_native_layer_norm_ort_*float16
        test_ops::*.test_python_ref_errors__refs_where_ort
        test_reductions::*.test_bucketization_ort
        test_sort_and_select::*.test_stable_sort_against_numpy_ort_*
        test_tensor_creation_ops::*.test_randperm_ort
        test_torch::*.test_broadcast_fn_map*
        test_torch::*.test_complex_half_experimental_warning_ort
        test_torch::*.test_grad_scaler_deprecated_warning_ort
        test_torch::*.test_grad_scaling_state_dict_ort
        test_torch::*.test_tensor_storage_type_ort_*
    """,
    "The device takes a dtype that the CPU refuses.": """
        test_ops::*.test_dtypes___rmod___ort
        test_ops::*.test_dtypes_cdist_ort
        test_ops::*.test_dtypes_histc_ort
        test_ops::*.test_dtypes_nn_functional_avg_pool3d_ort
        test_ops::*.test_dtypes_nn_functional_max_pool1d_ort
        test_ops::*.test_dtypes_nn_functional_multi_margin_loss_ort
        test_ops::*.test_dtypes_nn_functional_pdist_ort
        test_ops::*.test_dtypes_special_zeta_ort
        test_ops::*.test_dtypes_trace_ort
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
        test_modules::*.test_grad_nn_TransformerEncoder_*_ort_float64
        test_modules::*.test_grad_nn_Transformer_ort_float64
        test_modules::*.test_gradgrad_nn_MultiheadAttention_*_ort_float64
    """,
    "Two ways to one result round differently, by more than the test allows.": """
        test_ops::*.test_backward_linalg_lstsq*_ort_float32
        test_ops::*.test_forward_ad_masked_prod_ort_float32
        test_ops::*.test_noncontiguous_samples_ldexp_ort_complex64
        test_ops::*.test_python_ref_torch_fallback_*_hinge_embedding_loss_ort_bfloat16
        test_reductions::*.test_ref_duplicate_values__refs_var_ort_float16
    """,
    "A result or a gradient has other strides than on the CPU.": """
        test_modules::*.test_memory_format_nn_GroupNorm_ort_*
        test_modules::*.test_memory_format_nn_LSTM_train_mode_ort_float[36]*
        test_modules::*.test_memory_format_nn_Re*Pad3d_ort_*
    """,
    "The device has no quantized tensors.": """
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
