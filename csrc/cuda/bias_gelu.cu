// GELU in the tanh form, written as x * sigmoid(x * (A + B * x^2)).
#include "pointwise.cuh"

constexpr float kA = 1.5957691216057308f, kB = 0.044715f * kA;  // A = 2 * sqrt(2 / pi)

struct Gelu {
  static constexpr int kIns = 1, kOuts = 1;
  static constexpr bool kDrops = false, kSums = false;
  static DEVICE void apply(const float (&in)[1], float, float (&out)[1]) {
    const float x = in[0];
    out[0] = x * sigmoid(x * (kA + kB * x * x));
  }
};

struct GeluGradient {
  static constexpr int kIns = 1, kOuts = 1;
  static constexpr bool kDrops = false, kSums = true;
  static DEVICE void apply(const float (&in)[1], float grad, float (&out)[1]) {
    const float x = in[0], gate = sigmoid(x * (kA + kB * x * x));
    out[0] = grad * gate * (1.f + x * (1.f - gate) * (kA + 3 * kB * x * x));
  }
};

EXPORT_POINTWISE(bias_gelu_forward, Gelu)
EXPORT_POINTWISE(bias_gelu_backward, GeluGradient)
