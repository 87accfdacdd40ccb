#include "runtime/ort/custom_ops.h"

#include "runtime/graph/serialize.h"
#include "runtime/ort/fused_kernel.h"

namespace torch_ort::runtime::ort {
namespace {

using graph::Ints;

// ONNX Runtime calls these through C, which an exception must not cross.
template <class Action>
OrtStatus* status_of(const Action& action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return api().CreateStatus(ORT_FAIL, error.what());
  }
}

struct Tensor {
  const void* data;
  Ints shape;
};

Tensor input_of(const OrtKernelContext& context, size_t index) {
  const OrtValue* value = nullptr;
  check(api().KernelContext_GetInput(&context, index, &value));
  const auto info = create<OrtTensorTypeAndShapeInfo>(api().GetTensorTypeAndShape, value);
  size_t rank = 0;
  check(api().GetDimensionsCount(info.get(), &rank));
  Tensor tensor{nullptr, Ints(rank)};
  check(api().GetDimensions(info.get(), tensor.shape.data(), rank));
  check(api().GetTensorData(value, &tensor.data));
  return tensor;
}

void* output_of(OrtKernelContext& context, size_t index, const Ints& shape) {
  OrtValue* value = nullptr;
  void* data = nullptr;
  check(api().KernelContext_GetOutput(&context, index, shape.data(), shape.size(), &value));
  check(api().GetTensorMutableData(value, &data));
  return data;
}

class FusedKernel {
 public:
  explicit FusedKernel(const OrtKernelInfo& info) {
    size_t words = 0;
    check(api().KernelInfoGetAttributeArray_int64(&info, "program", nullptr, &words));
    program_.resize(words * sizeof(int64_t) / sizeof(Instruction));
    check(api().KernelInfoGetAttributeArray_int64(&info, "program", &program_[0].op, &words));
    check(api().KernelInfo_GetInputCount(&info, &input_count_));
  }

  void compute(OrtKernelContext& context) const {
    const Tensor sizes = input_of(context, 0);
    FusedRun run(program_,
                 {static_cast<const int64_t*>(sizes.data), static_cast<size_t>(sizes.shape[0])});
    for (size_t index = 1; index < input_count_; ++index) {
      const Tensor input = input_of(context, index);
      run.add_input(input.data, input.shape);
    }
    for (const Instruction& instruction : program_) {
      if (instruction.output < 0) continue;
      run.set_output(instruction.output,
                     output_of(context, instruction.output, run.shape_of(instruction)));
    }
    const auto run_task = [](void* shared, size_t task) {
      static_cast<FusedRun*>(shared)->run_task(task);
    };
    if (run.task_count() == 1) return run.run_task(0);
    check(api().KernelContext_ParallelFor(&context, run_task, run.task_count(), 0, &run));
  }

 private:
  std::vector<Instruction> program_;
  size_t input_count_ = 0;
};

// It takes and returns any number of tensors of any types.
OrtCustomOp fused_op() {
  OrtCustomOp op{};
  op.version = kApiVersion;
  op.GetName = [](const OrtCustomOp*) { return "Fused"; };
  op.GetExecutionProviderType = [](const OrtCustomOp*) -> const char* { return nullptr; };
  op.GetInputTypeCount = op.GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
  op.GetInputType = op.GetOutputType = [](const OrtCustomOp*, size_t) {
    return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  };
  op.GetInputCharacteristic =
      op.GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_VARIADIC; };
  op.GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = [](const OrtCustomOp*) { return 1; };
  op.GetVariadicInputHomogeneity =
      op.GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 0; };
  op.CreateKernelV2 = [](const OrtCustomOp*, const OrtApi*, const OrtKernelInfo* info,
                         void** kernel) {
    return status_of([&] { *kernel = new FusedKernel(*info); });
  };
  op.KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
    return status_of([&] { static_cast<const FusedKernel*>(kernel)->compute(*context); });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<FusedKernel*>(kernel); };
  return op;
}

}  // namespace

void add_custom_ops(OrtSessionOptions& options) {
  static const OrtCustomOp fused = fused_op();
  // It must outlive every session.
  static OrtCustomOpDomain* const domain = [] {
    OrtCustomOpDomain* created = nullptr;
    check(api().CreateCustomOpDomain(graph::kCustomDomain, &created));
    check(api().CustomOpDomain_Add(created, &fused));
    return created;
  }();
  check(api().AddCustomOpDomain(&options, domain));
}

}  // namespace torch_ort::runtime::ort
