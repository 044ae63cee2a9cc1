// silu(gate) * up, where x holds the gate and then up.
#include "pointwise.h"

struct Swiglu {
  static constexpr int kIns = 2, kOuts = 1;
  static constexpr bool kDrops = false;
  static INLINE void apply(const Vec (&x)[2], Vec, Vec (&out)[1]) {
    out[0] = x[0] * sigmoid(x[0]) * x[1];
  }
};

struct SwigluGradient {
  static constexpr int kIns = 2, kOuts = 2;
  static constexpr bool kDrops = false;
  static INLINE void apply(const Vec (&x)[2], Vec grad, Vec (&out)[2]) {
    const Vec open = sigmoid(x[0]);
    out[0] = grad * x[1] * open * (1.f + x[0] * (1.f - open));
    out[1] = grad * x[0] * open;
  }
};

EXPORT_POINTWISE(swiglu_forward, Swiglu)
EXPORT_POINTWISE(swiglu_backward, SwigluGradient)
