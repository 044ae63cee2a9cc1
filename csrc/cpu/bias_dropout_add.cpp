// residual + dropout(x + bias). With the output's gradient as x, and neither bias nor residual,
// the same formula is its own backward.
#include "pointwise.h"

struct DropoutAdd {
  static constexpr int kIns = 1, kOuts = 1;
  static constexpr bool kDrops = true;
  static INLINE void apply(const Vec (&x)[1], Vec residual, Vec (&out)[1]) {
    out[0] = x[0] + residual;
  }
};

EXPORT_POINTWISE(bias_dropout_add, DropoutAdd)
