// silu(gate) * up, where x holds the gate and then up.
#include "pointwise.cuh"

struct Swiglu {
  static constexpr int kIns = 2, kOuts = 1;
  static constexpr bool kDrops = false, kSums = false;
  static DEVICE void apply(const float (&x)[2], float, float (&out)[1]) {
    out[0] = x[0] * sigmoid(x[0]) * x[1];
  }
};

struct SwigluGradient {
  static constexpr int kIns = 2, kOuts = 2;
  static constexpr bool kDrops = false, kSums = true;
  static DEVICE void apply(const float (&x)[2], float grad, float (&out)[2]) {
    const float open = sigmoid(x[0]);
    out[0] = grad * x[1] * open * (1.f + x[0] * (1.f - open));
    out[1] = grad * x[0] * open;
  }
};

EXPORT_POINTWISE(swiglu_forward, Swiglu)
EXPORT_POINTWISE(swiglu_backward, SwigluGradient)
