// A formula of pointwise.cuh whose result is written only in 8 bits: by rows, by columns, and with
// its largest magnitude, all in one pass. Widths are multiples of 16 and pointers are aligned.
//
// A thread transposes 8 x 8 elements in its registers. A warp is 8 such squares wide and 4 high, so
// each of its reads and writes covers whole 32-byte sectors.
#include "fp8.cuh"
#include "pointwise.cuh"

namespace {

constexpr int kAcross = 8, kDown = 16;  // a block's threads

// The transpose's rows are padded with zeros to a multiple of 16, which a product needs.
__host__ __device__ inline int64_t padded(int64_t rows) { return ceil_div(rows, 16) * 16; }

DEVICE int64_t first_row() { return (blockIdx.y * int64_t(kDown) + threadIdx.y) * kPack; }
DEVICE int64_t first_column() { return (blockIdx.x * int64_t(kAcross) + threadIdx.x) * kPack; }

DEVICE void store_transposed(uint8_t* to, int64_t stride, const uint2 (&square)[kPack]) {
  UNROLL for (int j = 0; j < kPack; ++j) {
    uint32_t words[2] = {};
    UNROLL for (int r = 0; r < kPack; ++r) {
      words[r / 4] |= ((j < 4 ? square[r].x : square[r].y) >> (j % 4 * 8) & 255) << (r % 4 * 8);
    }
    *reinterpret_cast<uint2*>(to + j * stride) = uint2{words[0], words[1]};
  }
}

struct Cast {
  const void *x, *bias, *other;
  float* partials;  // [blocks down, kOuts * width], or null
  int64_t rows, width;
  Fp8Output out;
};

template <class Formula, class T>
__global__ void __launch_bounds__(kAcross* kDown) cast_kernel(Cast a) {
  constexpr int kIns = Formula::kIns, kOuts = Formula::kOuts;
  const int64_t top = first_row(), column = first_column(), height = padded(a.rows);
  Fp8Encoder encoder(a.out);
  Floats sums[kOuts] = {};
  if (column < a.width && top < height) {
    Pack<T> raw_x[kPack][kIns] = {}, raw_other[kPack] = {};
    UNROLL for (int r = 0; r < kPack; ++r) {
      const int64_t row = top + r;
      if (row >= a.rows) continue;
      UNROLL for (int i = 0; i < kIns; ++i) {
        raw_x[r][i] = load<true>((const T*)a.x + (row * kIns + i) * a.width + column, kPack);
      }
      if (a.other) raw_other[r] = load<true>((const T*)a.other + row * a.width + column, kPack);
    }
    Floats bias[kIns] = {};
    UNROLL for (int i = 0; i < kIns; ++i) {
      if (a.bias) widen(load<true>((const T*)a.bias + i * a.width + column, kPack), bias[i]);
    }
    uint2 squares[kOuts][kPack] = {};
    UNROLL for (int r = 0; r < kPack; ++r) {
      if (top + r >= a.rows) continue;
      Floats x[kIns], other, out[kOuts];
      widen(raw_other[r], other);
      UNROLL for (int i = 0; i < kIns; ++i) widen(raw_x[r][i], x[i]);
      UNROLL for (int j = 0; j < kPack; ++j) {
        float inputs[kIns], outputs[kOuts];
        UNROLL for (int i = 0; i < kIns; ++i) inputs[i] = x[i][j] + bias[i][j];
        Formula::apply(inputs, other[j], outputs);
        UNROLL for (int i = 0; i < kOuts; ++i) sums[i][j] += out[i][j] = outputs[i];
      }
      UNROLL for (int i = 0; i < kOuts; ++i) {
        uint8_t* to = a.out.rows + ((top + r) * kOuts + i) * a.width + column;
        *reinterpret_cast<uint2*>(to) = squares[i][r] = encoder.encode(narrow<T>(out[i]));
      }
    }
    UNROLL for (int i = 0; i < kOuts; ++i) {
      if (!a.out.columns) continue;
      store_transposed(a.out.columns + (i * a.width + column) * height + top, height, squares[i]);
    }
  }
  encoder.finish();
  if constexpr (Formula::kSums) {
    if (!a.partials) return;
    UNROLL for (int i = 0; i < kOuts; ++i) {
      float* to = a.partials + (blockIdx.y * kOuts + i) * a.width + column;
      store_partial<true>(to, a.width - column, sums[i]);
    }
  }
}

__global__ void __launch_bounds__(kAcross* kDown)
    transpose_kernel(const uint8_t* from, uint8_t* to, int64_t rows, int64_t width) {
  const int64_t top = first_row(), column = first_column(), height = padded(rows);
  if (column >= width || top >= height) return;
  uint2 square[kPack] = {};
  UNROLL for (int r = 0; r < kPack; ++r) {
    if (top + r >= rows) continue;
    square[r] = *reinterpret_cast<const uint2*>(from + (top + r) * width + column);
  }
  store_transposed(to + column * height + top, height, square);
}

dim3 grid_for(int64_t rows, int64_t width) {
  return dim3(ceil_div(width, kAcross * kPack), ceil_div(rows, kDown * kPack));
}

template <class Formula, class T>
int run_cast(const Cast& a, void* sums, cudaStream_t stream) {
  const dim3 grid = grid_for(a.rows, a.width);
  const int error = launch(cast_kernel<Formula, T>, grid, dim3(kAcross, kDown), stream, a);
  if (error || !sums) return error;
  return finish_sums(a.partials, (T*)sums, grid.y, Formula::kOuts * a.width, stream);
}

struct Unchanged {
  static constexpr int kIns = 1, kOuts = 1;
  static constexpr bool kSums = false;
  static DEVICE void apply(const float (&x)[1], float, float (&out)[1]) { out[0] = x[0]; }
};

}  // namespace

extern "C" int fp8_transpose(const uint8_t* from, uint8_t* to, int64_t, int64_t rows, int64_t width,
                             cudaStream_t stream) {
  return launch(transpose_kernel, grid_for(rows, width), dim3(kAcross, kDown), stream, from, to,
                rows, width);
}

// With this meaning of the macro, the activations' own files export their 8-bit forms.
#undef EXPORT_POINTWISE
#define EXPORT_POINTWISE(name, Formula)                                                         \
  extern "C" int fp8_##name(const void* x, const void* bias, const void* other,                 \
                            const float* peak, float* seen, float* scale, uint8_t* by_rows,     \
                            uint8_t* by_columns, float* partials, void* sums, int64_t dtype,    \
                            int64_t rows, int64_t width, int64_t e5m2, int64_t top,             \
                            cudaStream_t stream) {                                              \
    const Fp8Output out = {peak, seen, scale, by_rows, by_columns, int(e5m2), int(top)};        \
    const Cast a = {x, bias, other, partials, rows, width, out};                                \
    if (dtype == 0) return run_cast<Formula, float>(a, sums, stream);                           \
    return dtype == 1 ? run_cast<Formula, __nv_bfloat16>(a, sums, stream)                       \
                      : int(cudaErrorInvalidValue);                                             \
  }

EXPORT_POINTWISE(cast, Unchanged)
#include "bias_gelu.cu"
#include "swiglu.cu"
