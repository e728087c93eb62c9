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

void norm(const NormArgs& a) {
  parallel_rows(a.rows, a.width, [&](int64_t row) {
    const float* x = a.x + row * a.width;
    const float mean = a.centre ? mean_of(x, a.width, [](Vec v) { return v; }) : 0;
    const float variance = mean_of(x, a.width, [&](Vec v) { return (v - mean) * (v - mean); });
    const float scale = 1 / std::sqrt(variance + a.eps);
    for (int64_t i = 0; i < a.width; i += kLanes) {
      const int64_t left = a.width - i;
      Vec y = (load_first(x + i, left) - mean) * scale * load_first(a.weight + i, left);
      if (a.bias) y += load_first(a.bias + i, left);
      store_first(a.out + row * a.width + i, y, left);
    }
  });
}

}  // namespace rollserve
