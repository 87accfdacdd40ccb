// What every generated kernel is compiled with. It includes no header, because NVRTC has none.

#ifdef __CUDACC_RTC__
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define UNROLL_COLUMNS _Pragma("unroll kUnrolled")
#define UNROLL_FOUR _Pragma("unroll 4")
#define KERNEL(name, Parameters)                         \
  extern "C" __global__ void __launch_bounds__(kThreads) \
      name(const __grid_constant__ Parameters p) {       \
    enter(p);                                            \
  }

DEVICE void* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

DEVICE void check_alignment(const void* /*address*/, int /*bytes*/) {}

template <class Word, class T>
DEVICE T read_words(const T* address) {
  Word words[sizeof(T) / sizeof(Word)];
  UNROLL for (int i = 0; i < sizeof(T) / sizeof(Word); ++i) {
    words[i] = __ldg(reinterpret_cast<const Word*>(address) + i);
  }
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

// Through the read-only cache, which lets the compiler move the load ahead of stores.
template <class T>
DEVICE T read_only(const T* address) {
  if constexpr (sizeof(T) >= 16) return read_words<uint4>(address);
  if constexpr (sizeof(T) == 8) return read_words<uint2>(address);
  if constexpr (sizeof(T) == 4) return read_words<unsigned>(address);
  if constexpr (sizeof(T) == 2) return read_words<unsigned short>(address);
  if constexpr (sizeof(T) == 1) return read_words<unsigned char>(address);
}

DEVICE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
#endif

using u8 = unsigned char;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u64 = unsigned long long;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7fc00000); }

struct Half {
  Half() = default;
  DEVICE explicit Half(float value) : bits(float_to_half(value)) {}
  DEVICE operator float() const { return half_to_float(bits); }

  unsigned short bits;
};

// The nearest bfloat16, as a float. The conversion of a pair puts its first number in the upper
// half, and has four times the throughput of the conversion of one.
DEVICE float round_to_bfloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(value), "f"(0.0f));
  return __uint_as_float(bits);
#else
  const unsigned bits = __float_as_uint(value);
  if (value != value) return not_a_number();
  return __uint_as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
#endif
}

struct BFloat16 {
  BFloat16() = default;
  DEVICE explicit BFloat16(float value) : bits(__float_as_uint(round_to_bfloat16(value)) >> 16) {}
  DEVICE operator float() const { return __uint_as_float(unsigned(bits) << 16); }

  unsigned short bits;
};

// A byte becomes the low bits of 2^23, since the instruction that converts integers is slow.
DEVICE float byte_to_float(u8 value) { return __uint_as_float(0x4b000000 | value) - 8388608.0f; }
DEVICE float byte_to_float(i8 value) {
  return __uint_as_float(0x4b000080 ^ u8(value)) - 8388736.0f;
}

// What is too large becomes infinite, or NaN in the type that has no infinity.
template <int kMantissa, bool kHasInfinity>
struct Float8 {
  static constexpr int kBias = (1 << (6 - kMantissa)) - 1;
  static constexpr int kDropped = 23 - kMantissa;

  Float8() = default;
  DEVICE explicit Float8(float value) {
    const unsigned wide = __float_as_uint(value) & 0x7fffffff;
    const unsigned to_even = (1u << (kDropped - 1)) - 1 + (wide >> kDropped & 1);
    unsigned code = ((wide + to_even) >> kDropped) - ((127 - kBias) << kMantissa);
    if (wide < (128u - kBias) << 23) code = rintf(fabsf(value) * (1 << (kBias - 1 + kMantissa)));
    const unsigned most = kHasInfinity && value == value ? 0x7c : 0x7f;
    bits = (code < most ? code : most) | (__float_as_uint(value) >> 24 & 0x80);
  }
  // Both fit into the bits of a half, the one with a shorter exponent.
  DEVICE operator float() const {
    if (kHasInfinity) return half_to_float(bits << 8);
    if ((bits & 0x7f) == 0x7f) return not_a_number();
    return half_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
  }

  u8 bits;
};

using Float8E4M3 = Float8<3, false>;
using Float8E5M2 = Float8<2, true>;

// Its alignment is what makes the compiler move it 16 bytes at a time.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T lanes[kCount];
};

template <int kCount, class T>
DEVICE Vector<T, kCount> load(const T* address) {
  check_alignment(address, alignof(Vector<T, kCount>));
  return *reinterpret_cast<const Vector<T, kCount>*>(address);
}

// For memory that the kernel does not write.
template <int kCount, class T>
DEVICE Vector<T, kCount> load_constant(const T* address) {
  check_alignment(address, alignof(Vector<T, kCount>));
  return read_only(reinterpret_cast<const Vector<T, kCount>*>(address));
}

// A bool tensor may be a view of any bytes.
template <int kCount>
DEVICE Vector<bool, kCount> truths(const Vector<u8, kCount>& bytes) {
  Vector<bool, kCount> vector;
  UNROLL for (int i = 0; i < kCount; ++i) vector.lanes[i] = bytes.lanes[i] != 0;
  return vector;
}

template <int kCount>
DEVICE Vector<bool, kCount> load(const bool* address) {
  return truths(load<kCount>(reinterpret_cast<const u8*>(address)));
}

template <int kCount>
DEVICE Vector<bool, kCount> load_constant(const bool* address) {
  return truths(load_constant<kCount>(reinterpret_cast<const u8*>(address)));
}

template <int kCount, class T>
DEVICE Vector<T, kCount> repeated(T value) {
  Vector<T, kCount> vector;
  UNROLL for (T& lane : vector.lanes) lane = value;
  return vector;
}

template <class T, int kCount>
DEVICE void store(T* address, const Vector<T, kCount>& vector) {
  check_alignment(address, alignof(Vector<T, kCount>));
  *reinterpret_cast<Vector<T, kCount>*>(address) = vector;
}

// The Philox op. One block of Philox4x32-10 gives four numbers, and `first` is a multiple of
// kCount.
template <int kCount>
DEVICE Vector<float, kCount> uniform(u64 seed, u64 offset, u64 first) {
  Vector<float, kCount> numbers;
  UNROLL for (int done = 0; done < kCount; done += 4) {
    const u64 block = (first + done) / 4;
    unsigned c0 = block, c1 = block >> 32, c2 = offset, c3 = offset >> 32;
    UNROLL for (unsigned round = 0; round < 10; ++round) {
      const u64 product0 = u64(c0) * 0xD2511F53u;
      const u64 product2 = u64(c2) * 0xCD9E8D57u;
      c0 = unsigned(product2 >> 32) ^ c1 ^ (unsigned(seed) + round * 0x9E3779B9u);
      c1 = product2;
      c2 = unsigned(product0 >> 32) ^ c3 ^ (unsigned(seed >> 32) + round * 0xBB67AE85u);
      c3 = product0;
    }
    UNROLL for (int i = 0; i < (kCount < 4 ? kCount : 4); ++i) {
      const unsigned word = kCount < 4 ? first % 4 + i : i;
      const unsigned bits = word < 2 ? (word == 0 ? c0 : c1) : (word == 2 ? c2 : c3);
      numbers.lanes[done + i] = float(bits >> 8) * (1.0f / (1 << 24));
    }
  }
  return numbers;
}

template <class T>
DEVICE T fail(T safe, i32* status) {
  *status = 1;
  return safe;
}

struct ReduceSum {
  template <class T>
  static DEVICE T combine(T a, T b) {
    return a + b;
  }
};

struct ReduceProd {
  template <class T>
  static DEVICE T combine(T a, T b) {
    return a * b;
  }
};

// As in PyTorch, NaN beats every number, and of equals the first one wins.
template <bool kGreatest>
struct Extremum {
  template <class T>
  static DEVICE T combine(T a, T b) {
    return (kGreatest ? b > a : b < a) || b != b ? b : a;
  }
};

template <class T, class Index>
struct Candidate {
  T value;
  Index index;
};

template <class T, class Index>
DEVICE Candidate<T, Index> candidate(T value, Index index) {
  return {value, index};
}

template <bool kGreatest>
struct ArgExtremum {
  template <class C>
  static DEVICE C combine(C a, C b) {
    const bool a_is_nan = a.value != a.value;
    const bool b_is_nan = b.value != b.value;
    const bool tie = a.value == b.value || (a_is_nan && b_is_nan);
    const bool better = (kGreatest ? b.value > a.value : b.value < a.value) || b_is_nan;
    return (tie ? b.index < a.index : better) ? b : a;
  }
};

using ReduceMax = Extremum<true>;
using ReduceMin = Extremum<false>;
using ArgMax = ArgExtremum<true>;
using ArgMin = ArgExtremum<false>;

// For a Vector, or for Several.
template <class Op>
struct Lanewise {
  template <template <class, int> class Lanes, class T, int kCount>
  static DEVICE Lanes<T, kCount> combine(Lanes<T, kCount> a, const Lanes<T, kCount>& b) {
    UNROLL for (int i = 0; i < kCount; ++i) a.lanes[i] = Op::combine(a.lanes[i], b.lanes[i]);
    return a;
  }
};

// Several accumulators of a row, which then share their barriers. Unlike a Vector, it may have any
// number of lanes, and is not padded.
template <class T, int kCount>
struct Several {
  T lanes[kCount];
};

template <class T, class... Rest>
DEVICE Several<T, 1 + sizeof...(Rest)> several(T first, Rest... rest) {
  return {{first, rest...}};
}

template <class T>
DEVICE T exchange(T value, int distance) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  UNROLL for (unsigned& word : words) word = __shfl_xor_sync(0xffffffff, word, distance);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Among `count` neighbouring threads of a warp, which is a power of two.
template <class Op, class T>
DEVICE T combine_in_warp(T value, unsigned count) {
  UNROLL for (unsigned distance = 16; distance > 0; distance /= 2) {
    if (distance < count) value = Op::combine(value, exchange(value, distance));
  }
  return value;
}

// Both axes of a block are powers of two, and it is made of whole warps.
template <class Op, class T>
DEVICE T combine_along_x(T value) {
  value = combine_in_warp<Op>(value, blockDim.x);
  if (blockDim.x <= 32) return value;
  const unsigned warps = blockDim.x / 32;
  T* slots = static_cast<T*>(shared_memory()) + threadIdx.y * warps;
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = value;
  __syncthreads();
  value = slots[threadIdx.x & (warps - 1)];
  __syncthreads();
  return combine_in_warp<Op>(value, warps);
}

template <class Op, class T>
DEVICE T combine_along_y(T value) {
  if (blockDim.y == 1) return value;
  for (int distance = 16; distance >= blockDim.x; distance /= 2) {
    value = Op::combine(value, exchange(value, distance));
  }
  const int stride = blockDim.x < 32 ? 32 : blockDim.x;
  const int count = blockDim.x * blockDim.y / stride;
  T* slots = static_cast<T*>(shared_memory());
  slots[threadIdx.y * blockDim.x + threadIdx.x] = value;
  __syncthreads();
  value = slots[threadIdx.x];
  UNROLL_FOUR for (int i = 1; i < count; ++i) {
    value = Op::combine(value, slots[threadIdx.x + i * stride]);
  }
  __syncthreads();
  return value;
}

// Several parts in one launch. The entries past the last part start at a block that no grid has.
template <class Args, int kCapacity>
struct Batch {
  i64 first_block[kCapacity];
  Args parts[kCapacity];
};

template <class Args>
DEVICE void enter(const Args& args) {
  run(args, blockIdx.x);
}

template <class Args, int kCapacity>
DEVICE void enter(const Batch<Args, kCapacity>& batch) {
  int low = 0;
  for (int high = kCapacity; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (batch.first_block[middle] <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  run(batch.parts[low], blockIdx.x - unsigned(batch.first_block[low]));
}
