// Small ops on rows, from which layers are put together.
#include <algorithm>

#include "functions.h"
#include "kernels.h"
#include "pool.h"
#include "scratch.h"
#include "simd.h"

namespace rollserve {

void block_diagonal(const LinearArgs* blocks, int64_t count, const float* x, int64_t rows,
                    bool mixed_precision, float* out) {
  const int64_t depth = blocks->weight.depth, width = blocks->width;
  parallel_for(count, [&](int64_t block) {
    thread_local Scratch scratch;
    float* inputs = scratch.reserve<float>(rows * (depth + width));
    LinearArgs args = blocks[block];
    args.x = inputs;
    args.out = inputs + rows * depth;
    args.rows = rows;
    args.mixed_precision = mixed_precision;
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(x + (row * count + block) * depth, depth, inputs + row * depth);
    }
    linear(args);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(args.out + row * width, width, out + (row * count + block) * width);
    }
  });
}

void multiply(const MultiplyArgs& a) {
  parallel_rows(a.rows, a.width, [&](int64_t row) {
    for (int64_t d = 0; d < a.width; d += kLanes) {
      const int64_t at = row * a.width + d, left = a.width - d;
      Vec y = load_first(a.x + at, left);
      const float* factors = a.factors + row * a.factors_stride;
      y *= a.by_row ? splat(*factors) : load_first(factors + d, left);
      if (a.residual) y += load_first(a.residual + at, left);
      store_first(a.out + at, y, left);
    }
  });
}

void scale_logits(float* x, int64_t count, float scale, float softcap) {
  parallel_rows(ceil_div(count, kLanes), kLanes, [&](int64_t vector) {
    const int64_t at = vector * kLanes;
    const Vec y = load_first(x + at, count - at) * scale;
    store_first(x + at, softcap ? softcap * tanh(y / softcap) : y, count - at);
  });
}

}  // namespace rollserve
