// Eight neighbouring elements, the unit in which a thread reads and writes.
//
// Every kernel has two forms. The Whole one needs 16-byte aligned pointers and rows made of whole
// packs, and moves 16 bytes at a time. The other takes anything, and moves single elements.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int kPack = 8;
using Floats = float[kPack];

// Elements as they lie in memory. Loading is apart from converting, so that a thread can have
// several loads in flight before it waits for the first.
template <class T>
struct Pack {
  uint32_t word[kPack * sizeof(T) / 4];
};

template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

// `left` counts the elements from `from` to the end of the row. Those beyond it read as zero.
template <bool Whole, class T>
DEVICE Pack<T> load(const T* from, int64_t left) {
  if constexpr (Whole) {
    Pack<T> pack;
    UNROLL for (int i = 0; i < int(sizeof pack / 16); ++i) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[i];
      pack.word[4 * i] = four.x, pack.word[4 * i + 1] = four.y;
      pack.word[4 * i + 2] = four.z, pack.word[4 * i + 3] = four.w;
    }
    return pack;
  } else {
    constexpr int kPerWord = 4 / sizeof(T);
    const int count = left < kPack ? int(left) : kPack;
    Pack<T> pack = {};
    UNROLL for (int j = 0; j < kPack; ++j) {
      const uint32_t bits = j < count ? reinterpret_cast<const Bits<T>*>(from)[j] : 0;
      pack.word[j / kPerWord] |= bits << (j % kPerWord * 16);
    }
    return pack;
  }
}

template <bool Whole, class T>
DEVICE void store(T* to, int64_t left, const Pack<T>& pack) {
  if constexpr (Whole) {
    // An assignment would do the same, but the compiler sometimes splits it into four stores.
    UNROLL for (int i = 0; i < int(sizeof pack / 16); ++i) {
      const uint32_t* word = pack.word + 4 * i;
      __stwb(reinterpret_cast<uint4*>(to) + i, uint4{word[0], word[1], word[2], word[3]});
    }
  } else {
    constexpr int kPerWord = 4 / sizeof(T);
    const int count = left < kPack ? int(left) : kPack;
    UNROLL for (int j = 0; j < kPack; ++j) {
      const uint32_t bits = pack.word[j / kPerWord] >> (j % kPerWord * 16);
      if (j < count) reinterpret_cast<Bits<T>*>(to)[j] = Bits<T>(bits);
    }
  }
}

template <class T>
DEVICE void widen(const Pack<T>& pack, Floats& values) {
  UNROLL for (int j = 0; j < kPack; ++j) {
    if constexpr (std::is_same_v<T, float>) {
      values[j] = __uint_as_float(pack.word[j]);
    } else {
      const uint32_t word = pack.word[j / 2];
      if constexpr (std::is_same_v<T, __half>) {
        values[j] = __half2float(__ushort_as_half(uint16_t(j % 2 ? word >> 16 : word)));
      } else {
        values[j] = __uint_as_float(j % 2 ? word & 0xffff0000u : word << 16);
      }
    }
  }
}

// Two values rounded to a 16-bit type, in one instruction.
template <class T>
DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, 4);
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, 4);
  }
  return word;
}

template <class T>
DEVICE Pack<T> narrow(const Floats& values) {
  Pack<T> pack;
  if constexpr (std::is_same_v<T, float>) {
    UNROLL for (int j = 0; j < kPack; ++j) pack.word[j] = __float_as_uint(values[j]);
  } else {
    UNROLL for (int j = 0; j < kPack / 2; ++j) {
      pack.word[j] = narrow_pair<T>(values[2 * j], values[2 * j + 1]);
    }
  }
  return pack;
}

// The host's side.

__host__ __device__ inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Null pointers count as aligned.
template <class... Pointee>
bool aligned(const Pointee*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) | ...) & 15) == 0;
}

// Calls run(T*, bool_constant<Whole>), whose arguments only carry types.
template <class Run>
int dispatch(int64_t dtype, bool whole, Run run) {
  auto with = [&](auto* type) -> int {
    return whole ? run(type, std::true_type{}) : run(type, std::false_type{});
  };
  if (dtype == 0) return with(static_cast<float*>(nullptr));
  if (dtype == 1) return with(static_cast<__nv_bfloat16*>(nullptr));
  if (dtype == 2) return with(static_cast<__half*>(nullptr));
  return cudaErrorInvalidValue;
}
#define ELEMENT(type) std::remove_pointer_t<decltype(type)>

template <class... Parameters, class... Arguments>
int launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
           Arguments... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = block;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, Parameters(arguments)...);
}

// How many blocks of this kernel the device runs at once.
template <class Kernel>
int64_t resident_blocks(Kernel kernel, dim3 block) {
  int device = 0, processors = 1, each = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, block.x * block.y, 0);
  return int64_t(processors) * (each > 1 ? each : 1);
}
