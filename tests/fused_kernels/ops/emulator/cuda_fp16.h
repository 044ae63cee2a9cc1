#pragma once

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;
  __half() = default;
  __attribute__((noinline)) explicit __half(float value) {
    const float size = fabsf(value);
    if (!(size < 65520.f)) {
      bits = size != size ? 0x7fff : 0x7c00;
    } else {  // a significand that rounds up to 2048 carries into the exponent
      const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
      bits = ((exponent + 14) << 10) + int(rintf(ldexpf(size, 10 - exponent)));
    }
    bits |= __float_as_uint(value) >> 16 & 0x8000;
  }
  __attribute__((noinline)) explicit operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? ldexpf(fraction, -24)
                                       : ldexpf(fraction + 1024, exponent - 25);
    return bits & 0x8000 ? -size : size;
  }
};

struct __half2_raw { uint16_t x, y; };

inline __half __ushort_as_half(uint16_t bits) { return same_bits<__half>(bits); }
inline float __half2float(__half value) { return float(value); }
inline __half2_raw __floats2half2_rn(float low, float high) {
  return {__half(low).bits, __half(high).bits};
}
