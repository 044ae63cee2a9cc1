#pragma once

#include "cuda_runtime.h"

struct __nv_bfloat16 {
  uint16_t bits;
  explicit __nv_bfloat16(float value) {
    const uint32_t wide = __float_as_uint(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};

struct __nv_bfloat162_raw { uint16_t x, y; };

inline __nv_bfloat162_raw __floats2bfloat162_rn(float low, float high) {
  return {__nv_bfloat16(low).bits, __nv_bfloat16(high).bits};
}
