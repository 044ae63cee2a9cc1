// Scaling and rounding to the two 8-bit types, as the last step of a kernel.
#pragma once

#include "pack.cuh"

#if __CUDA_ARCH__ >= 890
#include <cuda_fp8.h>
#endif

struct Fp8Output {
  const float* peak;  // the magnitude that sets the scale
  float* seen;        // raised to the largest magnitude met; may be null
  float* scale;       // receives what the bytes must be multiplied by
  uint8_t *rows, *columns;  // the tensor and its transpose; `columns` may be null
  int e5m2, top;            // the peak is scaled into [2^top, 2^(top + 1))
};

// To nearest even, and at most the type's largest number.
template <bool E5m2>
DEVICE uint32_t fp8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE,
                                  E5m2 ? __NV_E5M2 : __NV_E4M3);
#else  // the toolkit's own stand-in goes through doubles, and takes long to compile
  constexpr int kFraction = E5m2 ? 2 : 3, kBias = E5m2 ? 15 : 7, kCut = 23 - kFraction;
  auto one = [](float x) -> uint32_t {
    const float size = fminf(fabsf(x), E5m2 ? 57344.f : 448.f);
    const uint32_t bits = __float_as_uint(size);
    const uint32_t rounded = (bits + (1u << (kCut - 1)) - 1 + (bits >> kCut & 1)) >> kCut;
    const uint32_t code = size * (1 << (kBias - 1)) < 1.f
                              ? uint32_t(rintf(size * (1 << (kBias - 1 + kFraction))))
                              : rounded - ((127 - kBias) << kFraction);
    return x != x ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
  };
  return one(low) | one(high) << 8;
#endif
}

// One for each thread.
struct Fp8Encoder {
  const Fp8Output& to;
  int shift;
  float largest = 0;

  DEVICE explicit Fp8Encoder(const Fp8Output& output) : to(output) {
    const int field = __float_as_uint(*to.peak) >> 23 & 255, wanted = to.top - (field - 127);
    shift = field == 0 || field == 255 ? 0 : wanted < -60 ? -60 : wanted > 60 ? 60 : wanted;
  }

  // It takes a pack, so that fusing the cast gives the same bytes as casting afterwards.
  template <class T>
  DEVICE uint2 encode(const Pack<T>& pack) {
    Floats x;
    widen(pack, x);
    UNROLL for (int j = 0; j < kPack; ++j) {
      largest = fmaxf(largest, fabsf(x[j]));
      // Adding x * 0 turns infinity into NaN. Saturation would hide it from the loop's check.
      x[j] = fmaf(x[j], 0.f, x[j] * __uint_as_float((127 + shift) << 23));
    }
    return to.e5m2 ? bytes<true>(x) : bytes<false>(x);
  }

  // Whole warps must call it. A maximum does not depend on the order of the atomics.
  DEVICE void finish() {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    if (thread == 0 && blockIdx.x == 0 && blockIdx.y == 0) {
      *to.scale = __uint_as_float((127 - shift) << 23);
    }
    if (!to.seen) return;
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(0xffffffffu, largest, distance));
    }
    if (thread % 32 == 0 && largest > *to.seen) {
      atomicMax(reinterpret_cast<unsigned*>(to.seen), __float_as_uint(largest));
    }
  }

  template <bool E5m2>
  static DEVICE uint2 bytes(const Floats& x) {
    return {fp8_pair<E5m2>(x[0], x[1]) | fp8_pair<E5m2>(x[2], x[3]) << 16,
            fp8_pair<E5m2>(x[4], x[5]) | fp8_pair<E5m2>(x[6], x[7]) << 16};
  }
};
