// LayerNorm and RMSNorm. One thread does a whole row.
#include <cmath>

#include "kernels.h"
#include "pool.h"
#include "simd.h"

namespace rollserve {
namespace {

template <class F>
float mean_of(const float* x, int64_t width, F f) {
  Vec sum{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec term = f(load_first(x + i, width - i));
    sum += lane_numbers() < int32_t(width - i) ? term : Vec{};
  }
  return sum_lanes(sum) / width;
}

}  // namespace

void norm_row(const NormWeights& w, const float* x, const float* residual, float* out) {
  const float mean = w.centre ? mean_of(x, w.width, [](Vec v) { return v; }) : 0;
  const float variance = mean_of(x, w.width, [&](Vec v) { return (v - mean) * (v - mean); });
  const float scale = 1 / std::sqrt(variance + w.eps);
  for (int64_t i = 0; i < w.width; i += kLanes) {
    const int64_t left = w.width - i;
    // For the next row, whose first pass has too little arithmetic to hide a miss.
    prefetch_to_l1(x + w.width + i);
    prefetch_to_write(out + w.width + i);
    Vec y = (load_first(x + i, left) - mean) * scale * load_first(w.weight + i, left);
    if (w.bias) y += load_first(w.bias + i, left);
    if (residual) y += load_first(residual + i, left);
    store_first(out + i, y, left);
  }
}

void norm(const NormArgs& a) {
  parallel_rows(a.rows, a.weights.width, [&](int64_t row) {
    const int64_t at = row * a.weights.width;
    norm_row(a.weights, a.x + at, a.residual ? a.residual + at : nullptr, a.out + at);
  });
}

}  // namespace rollserve
