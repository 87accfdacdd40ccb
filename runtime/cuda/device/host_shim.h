// The part of CUDA that generated kernels use, for the host's compiler. The host driver includes
// this too, for HostThread. It includes no header, so that a kernel compiles quickly.

#ifndef TORCH_ORT_HOST_SHIM_H
#define TORCH_ORT_HOST_SHIM_H

// The thread that is running. The driver changes it as it goes from one to the next.
struct HostThread {
  struct Index {
    unsigned x;
    unsigned y;
  };

  Index thread;
  Index block;
  Index block_size;
  void* shared;
  unsigned* mailboxes;  // one for each thread of the block
  void (*sync_warp)();
  void (*sync_block)();
  bool misaligned;
};

#ifdef TORCH_ORT_HOST_KERNEL

static HostThread* current;

#define DEVICE inline
#define UNROLL
#define ROLLED
#define UNROLL_COLUMNS
#define UNROLL_FOUR
#define threadIdx (current->thread)
#define blockIdx (current->block)
#define blockDim (current->block_size)
#define memcpy __builtin_memcpy
#define KERNEL(name, Parameters)                                            \
  extern "C" unsigned long parameter_bytes() { return sizeof(Parameters); } \
  extern "C" void fused(HostThread* thread, const void* parameters) {       \
    current = thread;                                                       \
    enter(*static_cast<const Parameters*>(parameters));                     \
  }

#define UNARY(name)                \
  extern "C" float name##f(float); \
  extern "C" double name(double);
#define BINARY(name)                      \
  extern "C" float name##f(float, float); \
  extern "C" double name(double, double);
// clang-format off
UNARY(fabs) UNARY(exp) UNARY(log) UNARY(sqrt) UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf)
UNARY(atan) UNARY(floor) UNARY(ceil) UNARY(rint) BINARY(fmod) BINARY(pow)
extern "C" float fmaf(float, float, float);

static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
// clang-format on
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

static unsigned short float_to_half(float value) {
  return __builtin_bit_cast(unsigned short, _Float16(value));
}

static float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

static void* shared_memory() { return current->shared; }

static void check_alignment(const void* address, int bytes) {
  if (reinterpret_cast<unsigned long>(address) % bytes != 0) current->misaligned = true;
}

template <class T>
static T read_only(const T* address) {
  return *address;
}

static void __syncthreads() { current->sync_block(); }

static unsigned __shfl_xor_sync(unsigned /*mask*/, unsigned value, int distance) {
  const unsigned self = threadIdx.y * blockDim.x + threadIdx.x;
  current->mailboxes[self] = value;
  current->sync_warp();
  const unsigned received = current->mailboxes[self ^ distance];
  current->sync_warp();
  return received;
}

#endif
#endif
