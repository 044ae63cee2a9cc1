// GELU in the tanh form, written as x * sigmoid(x * (A + B * x^2)).
#include "pointwise.h"

constexpr float kA = 1.5957691216057308f, kB = 0.044715f * kA;  // A = 2 * sqrt(2 / pi)

struct Gelu {
  static constexpr int kIns = 1, kOuts = 1;
  static constexpr bool kDrops = false;
  static INLINE void apply(const Vec (&in)[1], Vec, Vec (&out)[1]) {
    const Vec x = in[0];
    out[0] = x * sigmoid(x * (kA + kB * x * x));
  }
};

struct GeluGradient {
  static constexpr int kIns = 1, kOuts = 1;
  static constexpr bool kDrops = false;
  static INLINE void apply(const Vec (&in)[1], Vec grad, Vec (&out)[1]) {
    const Vec x = in[0], gate = sigmoid(x * (kA + kB * x * x));
    out[0] = grad * gate * (1.f + x * (1.f - gate) * (kA + 3 * kB * x * x));
  }
};

EXPORT_POINTWISE(bias_gelu_forward, Gelu)
EXPORT_POINTWISE(bias_gelu_backward, GeluGradient)
