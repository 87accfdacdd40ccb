// The only code that needs a GPU to run: loading, launching, capturing and waiting.

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "runtime/cuda/device/driver.h"
#include "runtime/cuda/device/files.h"

namespace torch_ort::runtime::cuda {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;
using c10::cuda::CUDAStream;

// While any thread captures, waiting for the whole device is an error that also breaks the capture,
// and PyTorch cannot empty its cache. Those hold this shared, and a capture holds it alone.
std::shared_mutex& capture_mutex() {
  static auto* instance = new std::shared_mutex();
  return *instance;
}

// One of our launches in a captured graph.
struct KernelNode {
  cudaGraphNode_t node;  // null if CUDA did not tell
  cudaKernel_t kernel;
  std::vector<int64_t> parameters;
};

// Those of the capture that this thread is making.
thread_local std::vector<KernelNode>* captured_nodes = nullptr;

// Right after a launch, its node is the only one that further work on the stream would wait for.
cudaGraphNode_t latest_node(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  size_t count = 0;
#if CUDART_VERSION >= 13000
  const cudaGraphEdgeData* edges = nullptr;
  C10_CUDA_CHECK(
      cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count));
#else
  C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &count));
#endif
  return count == 1 ? *nodes : nullptr;
}

class GpuKernel final : public Kernel {
 public:
  GpuKernel(const std::filesystem::path& binary, c10::DeviceIndex gpu)
      : image_(read_file(binary)), gpu_(gpu) {
    const c10::cuda::CUDAGuard guard(gpu_);
    C10_CUDA_CHECK(
        cudaLibraryLoadData(&library_, image_.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    C10_CUDA_CHECK(cudaLibraryEnumerateKernels(&kernel_, 1, library_));
  }

  GpuKernel(const GpuKernel&) = delete;
  GpuKernel& operator=(const GpuKernel&) = delete;

  ~GpuKernel() override {
    const std::shared_lock lock(capture_mutex());
    const c10::cuda::CUDAGuard guard(gpu_);
    C10_CUDA_IGNORE_ERROR(cudaDeviceSynchronize());  // a launch may still be queued
    C10_CUDA_IGNORE_ERROR(cudaLibraryUnload(library_));
  }

  void launch(const Geometry& geometry, std::span<const int64_t> parameters) const override {
    void* argument = const_cast<int64_t*>(parameters.data());  // NOLINT(*-const-cast): only read
    const CUDAStream stream = c10::cuda::getCurrentCUDAStream(gpu_);
    C10_CUDA_CHECK(cudaLaunchKernel(kernel_, dim3(geometry.blocks),
                                    dim3(geometry.threads_x, geometry.threads_y), &argument,
                                    geometry.shared_bytes, stream));
    if (captured_nodes == nullptr) return;
    captured_nodes->push_back(
        {latest_node(stream), kernel_, {parameters.begin(), parameters.end()}});
  }

 private:
  std::string image_;
  c10::DeviceIndex gpu_;
  cudaLibrary_t library_ = nullptr;
  cudaKernel_t kernel_ = nullptr;
};

using OwnedGraph = std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)>;

class GpuCapture final : public Capture {
 public:
  GpuCapture(OwnedGraph graph, std::vector<KernelNode> nodes, c10::DeviceIndex gpu)
      : graph_(std::move(graph)), nodes_(std::move(nodes)), gpu_(gpu) {
    C10_CUDA_CHECK(cudaGraphInstantiateWithFlags(&executable_, graph_.get(), 0));
  }

  GpuCapture(const GpuCapture&) = delete;
  GpuCapture& operator=(const GpuCapture&) = delete;

  // CUDA puts this off until a replay that is under way has ended.
  ~GpuCapture() override { C10_CUDA_IGNORE_ERROR(cudaGraphExecDestroy(executable_)); }

  void replay() override {
    C10_CUDA_CHECK(cudaGraphLaunch(executable_, c10::cuda::getCurrentCUDAStream(gpu_)));
  }

  // CUDA copies the parameters, and a replay that is already queued keeps its own.
  void update(size_t launch, const Geometry& geometry, std::span<const int64_t> changes) override {
    auto [node, kernel, parameters] = nodes_.at(launch);
    TORCH_CHECK(node != nullptr, "the node of a captured launch is not known");
    std::ranges::transform(parameters, changes, parameters.begin(), std::plus());
    void* argument = parameters.data();
    const cudaKernelNodeParams updated{
        .func = kernel,
        .gridDim = dim3(geometry.blocks),
        .blockDim = dim3(geometry.threads_x, geometry.threads_y),
        .sharedMemBytes = static_cast<unsigned>(geometry.shared_bytes),
        .kernelParams = &argument};
    C10_CUDA_CHECK(cudaGraphExecKernelNodeSetParams(executable_, node, &updated));
  }

 private:
  OwnedGraph graph_;  // its nodes name those of the executable
  std::vector<KernelNode> nodes_;
  c10::DeviceIndex gpu_;
  cudaGraphExec_t executable_ = nullptr;
};

// PyTorch's pool of streams would lend the same one to the user.
CUDAStream private_stream(c10::DeviceIndex gpu) {
  const c10::cuda::CUDAGuard guard(gpu);
  cudaStream_t stream = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return c10::cuda::getStreamFromExternal(stream, gpu);
}

class GpuDriver final : public Driver {
 public:
  explicit GpuDriver(c10::DeviceIndex gpu)
      : gpu_(gpu),
        capture_stream_(private_stream(gpu)),
        lasting_pool_(at::cuda::graph_pool_handle()),
        pool_(at::cuda::graph_pool_handle()) {}

  std::string architecture() const override {
    int major = 0;
    int minor = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu_));
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu_));
    return c10::str("sm_", major, minor);
  }

  std::shared_ptr<const Kernel> load(const std::filesystem::path& binary) override {
    return std::make_shared<GpuKernel>(binary, gpu_);
  }

  std::unique_ptr<Capture> capture(Work work, int64_t library_bytes) override {
    const std::unique_lock lock(capture_mutex(), std::try_to_lock);
    // PyTorch's other allocators have no pool that would keep a block for a replay.
    if (!lock || allocator::name() != "native") return nullptr;
    if (!make_room(library_bytes)) return nullptr;
    if (library_bytes != 0) allocate_workspaces();
    std::vector<KernelNode> nodes;
    captured_nodes = &nodes;
    const auto stop_noting = c10::make_scope_exit([] { captured_nodes = nullptr; });
    OwnedGraph graph = record(work);
    return std::make_unique<GpuCapture>(std::move(graph), std::move(nodes), gpu_);
  }

  void check_not_capturing() const override {
    const c10::cuda::CUDAGuard guard(gpu_);
    TORCH_CHECK(
        c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None,
        "torch_ort cannot run inside a CUDA graph capture; it captures its hot graphs itself");
  }

  void synchronize() override {
    const std::shared_lock lock(capture_mutex());
    const c10::cuda::CUDAGuard guard(gpu_);
    c10::cuda::device_synchronize();
  }

 private:
  void release_memory() override {
    synchronize();  // a replay may be under way
    const std::shared_lock lock(capture_mutex());
    for (; pool_uses_ != 0; --pool_uses_) allocator::releasePool(gpu_, pool_);
    pool_ = at::cuda::graph_pool_handle();
    pool_bytes_ = 0;
    allocator::emptyCache();
  }

  // The pool takes only memory that the program has done without so far, so a job that has fitted
  // goes on fitting. Before it grows by much, the blocks that held the same results go back.
  bool make_room(int64_t bytes) {
    constexpr int64_t kLargeGrowth = 128 << 20;
    if (bytes <= pool_bytes_) return true;
    size_t unused = 0;
    size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&unused, &total));
    if (std::cmp_greater(2 * bytes + kLargeGrowth, unused)) return false;
    if (bytes - pool_bytes_ >= kLargeGrowth) allocator::emptyCache();
    pool_bytes_ = bytes;
    return true;
  }

  void begin_pool(c10::MempoolId_t pool) const {
    allocator::beginAllocateToPool(
        gpu_, pool,
        [own = capture_stream_.stream()](cudaStream_t stream) { return stream == own; });
  }

  // PyTorch keeps cuBLAS's workspaces for each stream, and frees them when anyone asks. Those of a
  // replay must outlast that, and also the release of the pool.
  void allocate_workspaces() const {
    const c10::cuda::CUDAStreamGuard guard(capture_stream_);
    begin_pool(lasting_pool_);
    const auto leave =
        c10::make_scope_exit([&] { allocator::endAllocateToPool(gpu_, lasting_pool_); });
    const at::Tensor x = at::zeros({16, 16}, at::device({at::kCUDA, gpu_}).dtype(at::kHalf));
    at::addmm(x[0], x.mm(x), x);  // the bias takes it to cuBLASLt
    capture_stream_.synchronize();
  }

  // at::cuda::CUDAGraph would not do: after a broken capture, it leaves the allocator and the GPU's
  // generator believing that the capture goes on.
  OwnedGraph record(const Work& work) {
    const c10::cuda::CUDAStreamGuard guard(capture_stream_);
    begin_pool(pool_);
    ++pool_uses_;
    const auto leave_pool =
        c10::make_scope_exit([&] { allocator::endAllocateToPool(gpu_, pool_); });
    at::HostAllocator& pinned = *at::getHostAllocator(at::kCUDA);
    pinned.begin_allocate_to_pool(lasting_pool_, [own = capture_stream_.unwrap()](
                                                     c10::Stream stream) { return stream == own; });
    const auto leave_pinned =
        c10::make_scope_exit([&] { pinned.end_allocate_to_pool(lasting_pool_); });

    C10_CUDA_CHECK(cudaStreamBeginCapture(capture_stream_, cudaStreamCaptureModeThreadLocal));
    cudaGraph_t graph = nullptr;
    try {
      work();
    } catch (...) {
      if (cudaStreamEndCapture(capture_stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      cudaGetLastError();  // or the next launch of PyTorch's would report it
      throw;
    }
    C10_CUDA_CHECK(cudaStreamEndCapture(capture_stream_, &graph));
    return {graph, cudaGraphDestroy};
  }

  c10::DeviceIndex gpu_;
  CUDAStream capture_stream_;      // it is used for nothing else
  c10::MempoolId_t lasting_pool_;  // for workspaces and pinned memory
  c10::MempoolId_t pool_;          // all captures share it, since nothing in it outlives a replay
  int64_t pool_uses_ = 0;          // that PyTorch has counted
  int64_t pool_bytes_ = 0;         // the most that one capture has asked for
};

}  // namespace

extern "C" __attribute__((visibility("default"))) Driver* torch_ort_new_gpu_driver(int gpu) {
  return new GpuDriver(static_cast<c10::DeviceIndex>(gpu));
}

}  // namespace torch_ort::runtime::cuda
