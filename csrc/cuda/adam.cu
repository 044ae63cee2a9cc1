// AdamW with unscaling, clipping and the cast of the weights, in one pass. What changes from step
// to step is read from device memory, where a CUDA graph cannot freeze it.
#include <cmath>

#include "pack.cuh"

struct Adam {
  const float* grad;
  const float* scalars;  // learning rate, weight decay, step, gradient multiplier, skip
  float *master, *exp_avg, *exp_avg_sq;
  int64_t count, head, quads;  // `quads` aligned groups of four follow `head` single elements
  float beta1, beta2, rest1, rest2, log_beta1, log_beta2, eps;
};

template <class T>
__global__ void __launch_bounds__(256) adam_kernel(Adam a, T* weights) {
  if (a.scalars[4] != 0) return;
  const float lr = a.scalars[0], step = a.scalars[2], multiplier = a.scalars[3];
  const float shrink = 1.f - lr * a.scalars[1];
  // expm1 keeps 1 - beta^step exact while beta^step is still close to 1.
  const float stride = lr / -expm1f(step * a.log_beta1);
  const float correction = 1.f / sqrtf(-expm1f(step * a.log_beta2));
  auto update = [&](float grad, float& weight, float& mean, float& square) {
    grad *= multiplier;
    mean = fmaf(a.beta1, mean, a.rest1 * grad);
    square = fmaf(a.beta2, square, a.rest2 * grad * grad);
    weight = fmaf(weight, shrink, -stride * mean / fmaf(sqrtf(square), correction, a.eps));
  };

  const int64_t thread = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  const int64_t threads = gridDim.x * int64_t(blockDim.x);
  for (int64_t quad = thread; quad < a.quads; quad += threads) {
    const int64_t i = a.head + 4 * quad;
    const float4 g = *(const float4*)(a.grad + i);
    float4 w = *(float4*)(a.master + i), m = *(float4*)(a.exp_avg + i);
    float4 v = *(float4*)(a.exp_avg_sq + i);
    update(g.x, w.x, m.x, v.x);
    update(g.y, w.y, m.y, v.y);
    update(g.z, w.z, m.z, v.z);
    update(g.w, w.w, m.w, v.w);
    *(float4*)(a.master + i) = w, *(float4*)(a.exp_avg + i) = m, *(float4*)(a.exp_avg_sq + i) = v;
    if (weights) *(uint2*)(weights + i) = uint2{narrow_pair<T>(w.x, w.y), narrow_pair<T>(w.z, w.w)};
  }
  for (int64_t single = thread; single < a.count - 4 * a.quads; single += threads) {
    const int64_t i = single < a.head ? single : single + 4 * a.quads;
    float w = a.master[i], m = a.exp_avg[i], v = a.exp_avg_sq[i];
    update(a.grad[i], w, m, v);
    a.master[i] = w, a.exp_avg[i] = m, a.exp_avg_sq[i] = v;
    if (weights) weights[i] = T(w);
  }
}

// `dtype` is that of `weights`, which may be null.
extern "C" int adam_step(const float* grad, const float* scalars, float* master, float* exp_avg,
                         float* exp_avg_sq, uint16_t* weights, int64_t dtype, int64_t count,
                         double beta1, double beta2, double eps, cudaStream_t stream) {
  // Slices of flat buffers start anywhere, but usually all at the same offset.
  const int64_t head = least(count, -reinterpret_cast<uintptr_t>(master) / 4 % 4);
  const bool in_step = aligned(grad + head, master + head, exp_avg + head, exp_avg_sq + head) &&
                       (!weights || reinterpret_cast<uintptr_t>(weights + head) % 8 == 0);
  const Adam a = {grad, scalars, master, exp_avg, exp_avg_sq, count, head,
                  in_step ? (count - head) / 4 : 0, float(beta1), float(beta2), float(1 - beta1),
                  float(1 - beta2), float(log(beta1)), float(log(beta2)), float(eps)};
  auto run = [&](auto kernel) {
    const int64_t blocks = least(ceil_div(count, 4 * 256), resident_blocks(kernel, dim3(256)));
    return launch(kernel, dim3(blocks), dim3(256), stream, a, (void*)weights);
  };
  return dtype == 2 ? run(adam_kernel<__half>) : run(adam_kernel<__nv_bfloat16>);
}
