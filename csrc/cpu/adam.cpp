// AdamW with unscaling, clipping and the cast of the weights, in one pass. The arguments are those
// of ../cuda/adam.cu; `weights` is bf16 or null.
#include "threads.h"

extern "C" int adam_step(const float* grad, const float* scalars, float* master, float* exp_avg,
                         float* exp_avg_sq, Bfloat* weights, int64_t dtype, int64_t count,
                         double beta1, double beta2, double eps, int64_t threads) {
  if (weights && dtype != 1) return 1;
  if (scalars[4] != 0) return 0;
  const double lr = scalars[0], step = scalars[2];
  const float multiplier = scalars[3], shrink = 1 - lr * scalars[1];
  const float stride = lr / (1 - std::pow(beta1, step));
  const float correction = 1 / std::sqrt(1 - std::pow(beta2, step));
  const float keep1 = beta1, keep2 = beta2, rest1 = 1 - beta1, rest2 = 1 - beta2, floor = eps;
  constexpr int64_t kStretch = 16384;
  run_tasks((count + kStretch - 1) / kStretch, count, threads, [=](int64_t task) {
    each_vector(task * kStretch, std::min(count, (task + 1) * kStretch), [=](int64_t i, auto n) {
      const Vec g = load(grad + i, n) * multiplier;
      const Vec mean = load(exp_avg + i, n) * keep1 + g * rest1;
      const Vec square = load(exp_avg_sq + i, n) * keep2 + g * rest2 * g;
      Vec root;
      for (int j = 0; j < kLanes; ++j) root[j] = std::sqrt(square[j]);  // becomes one instruction
      const Vec weight = load(master + i, n) * shrink - stride * mean / (root * correction + floor);
      store(exp_avg + i, n, mean);
      store(exp_avg_sq + i, n, square);
      store(master + i, n, weight);
      if (weights) store(weights + i, n, weight);
    });
  });
  return 0;
}
