// out = activation(x W^T + bias + lora_delta) + residual, with fp32 products.
#include "panels.h"

namespace rollserve {
namespace {

// Each format widens one vector of a panel, at the first or the second of a pair of depths.
struct Fp32 {
  static constexpr int kPairBytes = 8 * kPanelWidth;
  static ALWAYS_INLINE Vec widen(const char* pair, int k, int vector) {
    return load(pair + (2 * k + vector) * kPairBytes / 4);
  }
};

struct Fp16 {
  static constexpr int kPairBytes = 4 * kPanelWidth;
  static ALWAYS_INLINE Vec widen(const char* pair, int k, int vector) {
    return load_fp16(pair + (2 * k + vector) * kPairBytes / 4);
  }
};

struct Bf16 {
  static constexpr int kPairBytes = 4 * kPanelWidth;
  static ALWAYS_INLINE Vec widen(const char* pair, int k, int vector) {
    return widen_bf16(pair + vector * kPairBytes / 2, k);
  }
};

template <class F>
void with_format(Format format, F f) {
  if (format == Format::kFp32) return f(Fp32{});
  if (format == Format::kFp16) return f(Fp16{});
  return f(Bf16{});
}

template <class W, int Rows, int NumPanels, class Fetch>
NO_INLINE void multiply(const LinearArgs& a, int64_t row, int64_t panel, Fetch fetch) {
  const int64_t depth = a.weight.depth, panel_bytes = a.weight.panel_bytes;
  const char* weights = panel_start(a.weight, panel);
  const char* coming = weights + fetch.ahead;
  const int64_t pace = ceil_div(W::kPairBytes, fetch.among);
  const Word* x = reinterpret_cast<const Word*>(a.x + row * depth);
  Vec sums[Rows][2 * NumPanels] = {};
  const auto widen = [&](int64_t k, Bits* w) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < 2 * NumPanels; ++v) {
      w[v] = (Bits)W::widen(weights + v / 2 * panel_bytes, k, v % 2);
    }
  };
  for (int64_t left = depth / 2; left > 0; --left) {
    // A lone row leaves its streams to the hardware's prefetcher: on Zen 3, ours cost a quarter.
    UNROLL for (int p = 0; Rows > 1 && p < NumPanels; ++p) {
      UNROLL for (int line = 0; line < W::kPairBytes; line += kCacheLine) {
        fetch.line(coming + p * panel_bytes + line);
      }
    }
    tile<Fp32Dot, 2>(sums, x, depth, widen);
    x += 2;
    weights += W::kPairBytes;
    coming += pace;
  }
  if (depth % 2) tile<Fp32Dot, 1>(sums, x, depth, widen);
  epilogue(a, row, panel, sums);
}

}  // namespace

void linear(const LinearArgs& a) {
  if (a.weight.format == Format::kQuantized) return linear_quantized(a);
#if HAS_BF16_DOT
  if (a.mixed_precision && a.weight.format >= Format::kBf16) return linear_bf16(a);
#endif
#if COMPRESSES_BF16
  if (a.weight.format == Format::kCompressed) return linear_compressed(a);
#endif
  with_format(a.weight.format, [&](auto format) {
    multiply_all(a, [&](auto rows, auto panels, auto... where) {
      multiply<decltype(format), decltype(rows)::value, decltype(panels)::value>(a, where...);
    });
  });
}

void embed(const Panels& weight, const int32_t* ids, int64_t count, float* out) {
  parallel_rows(count, weight.depth, [&](int64_t row) {
    if (weight.format == Format::kQuantized) {
      return embed_quantized(weight, ids[row], out + row * weight.depth);
    }
#if COMPRESSES_BF16
    if (weight.format == Format::kCompressed) {
      return embed_compressed(weight, ids[row], out + row * weight.depth);
    }
#endif
    with_format(weight.format, [&](auto format) {
      const char* panel = panel_start(weight, ids[row] / kPanelWidth);
      const int column = ids[row] % kPanelWidth;
      for (int64_t k = 0; k < weight.depth; ++k) {
        const Vec w = format.widen(panel + k / 2 * format.kPairBytes, k % 2, column / kLanes);
        out[row * weight.depth + k] = w[column % kLanes];
      }
    });
  });
}

}  // namespace rollserve
