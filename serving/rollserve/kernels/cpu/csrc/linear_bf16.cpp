// The linear kernel with bf16 products and fp32 sums. Activations are rounded once, beforehand.
#include "amx.h"
#include "compressed.h"
#include "panels.h"

#if HAS_BF16_DOT
namespace rollserve {
namespace {

constexpr int kSlabWords = kBf16Slab / 2;

RoundedRows round_rows(const LinearArgs& a, int64_t tile_rows) {
  const int64_t depth = a.weight.depth;
  const RoundedRows rounded(Split(a.rows, tile_rows), ceil_div(depth, kBf16Slab), 2 * kBf16Slab);
  parallel_rows(a.rows, depth, [&](int64_t row) {
    const float* x = a.x + row * depth;
    char* to = rounded.row(row);
    for (int64_t k = 0; k < rounded.slabs * kBf16Slab; k += 2 * kLanes) {
      store(to + k / kBf16Slab * rounded.slab_stride() + k % kBf16Slab * 2,
            Bf16Dot::round(load_first(x + k, depth - k),
                           load_first(x + k + kLanes, depth - k - kLanes)));
    }
  });
  return rounded;
}

// `weights` are plain bf16: the panels themselves, or a compressed one's expansion.
template <int Rows, int NumPanels>
NO_INLINE void multiply(const LinearArgs& a, const RoundedRows& x, const char* weights, int64_t row,
                        int64_t panel, Prefetch fetch) {
  constexpr int kPairBytes = 2 * sizeof(Bits);
  const int64_t panel_bytes = a.weight.panel_bytes;
  const int64_t pace = ceil_div(panel_bytes, x.slabs * kSlabWords * fetch.among);
  const char* coming = panel_start(a.weight, panel) + fetch.ahead;
  const char* slab = x.row(row);
  Vec sums[Rows][2 * NumPanels] = {};
  for (int64_t left = x.slabs; left > 0; --left, slab += x.slab_stride()) {
    const Word* words = reinterpret_cast<const Word*>(slab);
    tile<Bf16Dot>(sums, words, kSlabWords, kSlabWords, [&](int64_t k, Bits* w) {
      UNROLL for (int v = 0; v < 2 * NumPanels; ++v) {
        const int64_t offset = v / 2 * panel_bytes + v % 2 * sizeof(Bits);
        if (Rows > 1 && v % 2 * sizeof(Bits) % kCacheLine == 0)
          prefetch(coming + offset + k * pace);
        w[v] = load<Bits>(weights + offset + k * kPairBytes);
      }
    });
    weights += kSlabWords * kPairBytes;
    coming += kSlabWords * pace;
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int p = 0; p < NumPanels; ++p) {
      epilogue(a, row + r, panel + p, sums[r][2 * p], sums[r][2 * p + 1]);
    }
  }
}

#if COMPRESSES_BF16
// As `multiply`, decoding in registers. With `Keeps`, it also leaves the panel in `plain`.
template <int Rows, int NumPanels, bool Keeps>
NO_INLINE void multiply_compressed(const LinearArgs& a, const RoundedRows& x, Bits* plain,
                                   int64_t row, int64_t panel, Prefetch fetch) {
  using namespace compressed;
  const int64_t panel_bytes = a.weight.panel_bytes, pace = ceil_div(sizeof(Group), fetch.among);
  Reader readers[NumPanels];
  UNROLL for (int p = 0; p < NumPanels; ++p) readers[p] = Reader(a.weight, panel + p);
  const char* coming = readers[0].address(0) + fetch.ahead;
  const char* slab = x.row(row);
  Vec sums[NumPanels][Rows][2] = {};
  for (int32_t group = 0; group < a.weight.depth / 4; slab += x.slab_stride()) {
    NO_UNROLL for (int word = 0; word < kSlabWords; word += 2, ++group, coming += pace) {
      UNROLL for (int p = 0; p < NumPanels; ++p) {
        UNROLL for (size_t line = 0; line < sizeof(Group); line += kCacheLine) {
          prefetch(coming + p * panel_bytes + line);
        }
        Octets high[2];
        readers[p].high_bytes(group, high);
        const Word* words = reinterpret_cast<const Word*>(slab) + word;
        tile<Bf16Dot, 2>(sums[p], words, kSlabWords, [&](int64_t pair, Bits(&w)[2]) {
          readers[p].words(group, pair, high[pair], w);
          UNROLL for (int v = 0; Keeps && v < 2; ++v) plain[4 * group + 2 * pair + v] = w[v];
        });
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int p = 0; p < NumPanels; ++p) {
      epilogue(a, row + r, panel + p, sums[p][r][0], sums[p][r][1]);
    }
  }
}

thread_local Scratch plain_panel;

// Of the tiles that take turns on a panel, only the first decodes it.
void multiply_all_compressed(const LinearArgs& a, const RoundedRows& x) {
  multiply_all(a, [&](auto rows, auto panels, int64_t row, int64_t panel, Prefetch fetch) {
    constexpr int kRows = decltype(rows)::value, kPanels = decltype(panels)::value;
    if constexpr (kPanels == 1) {
      if (fetch.among > 1) {
        Bits* plain = plain_panel.reserve<Bits>(a.weight.depth);
        if (fetch.is_first)
          return multiply_compressed<kRows, 1, true>(a, x, plain, row, panel, fetch);
        return multiply<kRows, 1>(a, x, reinterpret_cast<const char*>(plain), row, panel, fetch);
      }
    }
    multiply_compressed<kRows, kPanels, false>(a, x, nullptr, row, panel, fetch);
  });
}
#endif

}  // namespace

void linear_bf16(const LinearArgs& a) {
#if HAS_AMX
  // Even for one row, since AMX and the vector instruction round their sums differently.
  multiply_on_amx(a, round_rows(a, amx::kMaxRows), nullptr);
#else
  const RoundedRows x = round_rows(a, kTileRows);
#if COMPRESSES_BF16
  if (a.weight.format == Format::kCompressed) return multiply_all_compressed(a, x);
#endif
  multiply_all(a, [&](auto rows, auto panels, int64_t row, int64_t panel, Prefetch fetch) {
    const char* weights = panel_start(a.weight, panel);
    multiply<decltype(rows)::value, decltype(panels)::value>(a, x, weights, row, panel, fetch);
  });
#endif
}

}  // namespace rollserve
#endif
