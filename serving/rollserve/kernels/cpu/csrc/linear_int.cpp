// The linear kernel over 8-bit and 4-bit weights, with integer dot products.
//
// Activations become 16-bit integers, with one scale for each row. Without VNNI that multiplies as
// fast as 8 bits would, and it leaves room for the outliers that 8 bits need group scales for.
// Sums within a group are exact, and groups are added in order, so batch mates change nothing.
#include <vector>

#include "panels.h"

namespace rollserve {
namespace {

constexpr int kStepBytes = sizeof(Shorts);

template <int Width>
struct Integers {
  static constexpr int kPairsPerStep = 8 / Width;
  static constexpr int kSteps = kGroupSize / 2 / kPairsPerStep;
  static constexpr int kGroupBytes = (1 + kSteps) * kStepBytes;

  // Both vectors' weights at one pair of depths, each in a lane's two halves.
  static ALWAYS_INLINE void widen(const char* group, int step, int pair, Shorts* w) {
    const Shorts words = load<Shorts>(group + (1 + step) * kStepBytes);
    UNROLL for (int v = 0; v < 2; ++v) w[v] =
        (words << (16 - Width * (2 * pair + v + 1))) >> (16 - Width);
  }
};

template <class F>
void with_format(Format format, F f) {
  return format == Format::kInt8 ? f(Integers<8>{}) : f(Integers<4>{});
}

struct Activations {
  int16_t* levels;  // [rows, stride], padded with zeros to whole groups
  float* scales;    // [rows]
  int64_t stride;
};

float quantize_row(const float* x, int64_t depth, int16_t* levels, int64_t stride) {
  Vec top{}, zero_if_finite{};
  for (int64_t k = 0; k < depth; k += kLanes) {
    const Vec v = load_first(x + k, depth - k), size = v < 0.f ? -v : v;
    top = size > top ? size : top;
    zero_if_finite += v * 0.f;
  }
  const float largest = std::max(max_lane(top), 1e-30f);
  typedef int16_t Narrow __attribute__((vector_size(2 * kLanes)));
  for (int64_t k = 0; k < stride; k += kLanes) {
    const Vec rounded = load_first(x + k, depth - k) * (INT16_MAX / largest) + kRounder;
    const Narrow narrow = __builtin_convertvector((Ints)rounded, Narrow);
    std::memcpy(levels + k, &narrow, sizeof narrow);
  }
  return largest / INT16_MAX + sum_lanes(zero_if_finite);  // so that a NaN reaches the output
}

template <class W, int Rows, int NumPanels>
void multiply(const LinearArgs& a, const Activations& x, int64_t row, int64_t panel,
              Prefetch prefetch) {
  constexpr int kVecs = 2 * NumPanels;
  const int64_t panel_bytes = a.weight.panel_bytes;
  Vec sums[Rows][kVecs] = {};
  for (int64_t g = 0; g < x.stride / kGroupSize; ++g) {
    const char* start = panel_start(a.weight, panel);
    const char* group = start + g * W::kGroupBytes;
    const char* coming = start + prefetch.ahead + g * (1 + W::kSteps) * prefetch.pace;
    const int16_t* levels = x.levels + row * x.stride + g * kGroupSize;
    Ints dots[Rows][kVecs] = {};
    NO_UNROLL for (int step = 0; step < W::kSteps; ++step) {
      UNROLL for (int p = 0; p < NumPanels; ++p) {
        __builtin_prefetch(coming + p * panel_bytes + step * prefetch.pace, 0, 2);
      }
      UNROLL for (int pair = 0; pair < W::kPairsPerStep; ++pair, levels += 2) {
        Shorts w[kVecs];
        UNROLL for (int p = 0; p < NumPanels; ++p)
            W::widen(group + p * panel_bytes, step, pair, w + 2 * p);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Shorts both = (Shorts)(load<int32_t>(levels + r * x.stride) + Ints{});
          UNROLL for (int v = 0; v < kVecs; ++v) dots[r][v] = dot_pairs(both, w[v], dots[r][v]);
        }
      }
    }
    Vec scales[kVecs];
    UNROLL for (int p = 0; p < NumPanels; ++p) widen_bf16(group + p * panel_bytes, scales + 2 * p);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVecs; ++v) {
        sums[r][v] = fma(__builtin_convertvector(dots[r][v], Vec), scales[v], sums[r][v]);
      }
    }
  }
  for (int r = 0; r < Rows; ++r) {
    const float scale = x.scales[row + r];
    for (int p = 0; p < NumPanels; ++p) {
      epilogue(a, row + r, panel + p, sums[r][2 * p] * scale, sums[r][2 * p + 1] * scale);
    }
  }
}

}  // namespace

void linear_int(const LinearArgs& a) {
  const int64_t depth = a.weight.depth, stride = ceil_div(depth, kGroupSize) * kGroupSize;
  thread_local std::vector<int16_t> levels;
  thread_local std::vector<float> scales;
  levels.resize(std::max<size_t>(levels.size(), a.rows * stride));
  scales.resize(a.rows);
  const Activations x{levels.data(), scales.data(), stride};
  parallel_rows(a.rows, depth, [&](int64_t row) {
    x.scales[row] = quantize_row(a.x + row * depth, depth, x.levels + row * stride, stride);
  });
  with_format(a.weight.format, [&](auto format) {
    const auto one_tile = [&](auto rows, auto panels, auto... where) {
      multiply<decltype(format), decltype(rows)::value, decltype(panels)::value>(a, x, where...);
    };
    if (a.rows == 1) return multiply_all<1, 2>(a, one_tile);
    multiply_all<kTileRows, kTileVecs / 2>(a, one_tile);
  });
}

void embed_int(const Panels& weight, int32_t id, float* out) {
  with_format(weight.format, [&](auto format) {
    using W = decltype(format);
    const int vector = id % kPanelWidth / kLanes, lane = id % kLanes;
    for (int64_t k = 0; k < weight.depth; ++k) {
      const char* group = panel_start(weight, id / kPanelWidth) + k / kGroupSize * W::kGroupBytes;
      const int pair = k % kGroupSize / 2;
      Vec scales[2];
      Shorts w[2];
      widen_bf16(group, scales);
      W::widen(group, pair / W::kPairsPerStep, pair % W::kPairsPerStep, w);
      out[k] = w[vector][2 * lane + k % 2] * scales[vector][lane];
    }
  });
}

}  // namespace rollserve
