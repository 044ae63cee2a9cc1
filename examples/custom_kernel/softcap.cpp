// y = cap * tanh(x / cap), on float32. A kernel is plain C functions, with no torch headers.
// Tensors arrive as pointers, ints as int64_t and floats as double; the thread count comes last.
#include <cmath>
#include <cstdint>

extern "C" int softcap_forward(const float* x, float* y, int64_t count, double cap,
                               int64_t threads) {
  const float limit = static_cast<float>(cap);
#pragma omp parallel for num_threads(threads)
  for (int64_t i = 0; i < count; ++i) y[i] = limit * std::tanh(x[i] / limit);
  return 0;
}

extern "C" int softcap_backward(const float* dy, const float* y, float* dx, int64_t count,
                                double cap, int64_t threads) {
  const float limit = static_cast<float>(cap);
#pragma omp parallel for num_threads(threads)
  for (int64_t i = 0; i < count; ++i) {
    const float t = y[i] / limit;
    dx[i] = dy[i] * (1.0f - t * t);
  }
  return 0;
}
