// The only code that needs a GPU to run: loading, launching, capturing and ordering streams.

#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>

#include <optional>

#include "runtime/cuda/device/driver.h"
#include "runtime/cuda/device/files.h"

namespace torch_ort::runtime::cuda {
namespace {

using c10::cuda::CUDAStream;

void wait_for(const CUDAStream& earlier, const CUDAStream& later) {
  at::cuda::CUDAEvent event;
  event.record(earlier);
  event.block(later);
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
    const c10::cuda::CUDAGuard guard(gpu_);
    C10_CUDA_IGNORE_ERROR(cudaDeviceSynchronize());  // a launch may still be queued
    C10_CUDA_IGNORE_ERROR(cudaLibraryUnload(library_));
  }

  void launch(const Geometry& geometry, std::span<const int64_t> parameters) const override {
    void* argument = const_cast<int64_t*>(parameters.data());  // NOLINT(*-const-cast): only read
    C10_CUDA_CHECK(cudaLaunchKernel(kernel_, dim3(geometry.blocks),
                                    dim3(geometry.threads_x, geometry.threads_y), &argument,
                                    geometry.shared_bytes, c10::cuda::getCurrentCUDAStream(gpu_)));
  }

 private:
  std::string image_;
  c10::DeviceIndex gpu_;
  cudaLibrary_t library_ = nullptr;
  cudaKernel_t kernel_ = nullptr;
};

class GpuCapture final : public Capture {
 public:
  explicit GpuCapture(std::shared_ptr<at::cuda::CUDAGraph> graph) : graph_(std::move(graph)) {}
  void replay() override { graph_->replay(); }

 private:
  std::shared_ptr<at::cuda::CUDAGraph> graph_;
};

class GpuDriver final : public Driver {
 public:
  explicit GpuDriver(c10::DeviceIndex gpu)
      : gpu_(gpu), capture_stream_(c10::cuda::getStreamFromPool(false, gpu)) {}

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

  void begin_run() override {
    TORCH_CHECK(
        c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None,
        "torch_ort cannot run inside a CUDA graph capture; it captures its hot graphs itself");
    const CUDAStream current = c10::cuda::getCurrentCUDAStream(gpu_);
    if (last_stream_ && *last_stream_ != current) wait_for(*last_stream_, current);
    last_stream_ = current;
  }

  // The default stream cannot capture. The real run is on the capturing stream too, so that cuBLAS
  // and cuDNN set up what they keep for a stream before the capture begins.
  std::unique_ptr<Capture> run_and_capture(Work work) override {
    const CUDAStream current = c10::cuda::getCurrentCUDAStream(gpu_);
    const c10::cuda::CUDAStreamGuard guard(capture_stream_);
    wait_for(current, capture_stream_);
    work(/*is_capturing=*/false);
    wait_for(capture_stream_, current);

    auto graph = std::make_shared<at::cuda::CUDAGraph>();
    graph->capture_begin(first_graph_ ? first_graph_->pool() : c10::MempoolId_t{0, 0},
                         cudaStreamCaptureModeThreadLocal);
    try {
      work(/*is_capturing=*/true);
    } catch (const c10::OutOfMemoryError&) {
      // During a capture, PyTorch's allocator cannot give back the blocks that it has cached.
      graph->capture_end();
      return nullptr;
    } catch (...) {
      graph->capture_end();
      throw;
    }
    graph->capture_end();
    if (!first_graph_) first_graph_ = graph;
    return std::make_unique<GpuCapture>(std::move(graph));
  }

 private:
  c10::DeviceIndex gpu_;
  CUDAStream capture_stream_;
  std::optional<CUDAStream> last_stream_;
  // Keeps alive the pool that all captures share. They can, since nothing in it outlives a replay.
  std::shared_ptr<at::cuda::CUDAGraph> first_graph_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) Driver* torch_ort_new_gpu_driver(int gpu) {
  return new GpuDriver(static_cast<c10::DeviceIndex>(gpu));
}

}  // namespace torch_ort::runtime::cuda
