// Turns a linear kernel's sums into outputs.
//
// Each step is a short loop over all of a tile's rows, so that the CPU overlaps their exponentials.
#include "functions.h"
#include "panels.h"

namespace rollserve {
namespace {

void add_lora_delta(const LinearArgs& a, int64_t row, int64_t rows, int64_t panel, PanelRow* sums) {
  const int64_t column = panel * (a.gated ? kLanes : kPanelWidth), count = a.width - column;
  for (int64_t r = 0; r < rows; ++r) {
    const float* delta = a.lora_delta + (row + r) * a.width * (a.gated ? 2 : 1) + column;
    sums[r][0] += load_first(delta, count);
    sums[r][1] +=
        a.gated ? load_first(delta + a.width, count) : load_first(delta + kLanes, count - kLanes);
  }
}

// Writes one vector of each row, and adds any residual.
ALWAYS_INLINE void write(const LinearArgs& a, int64_t row, int64_t rows, int64_t column,
                         const PanelRow* sums, int vector) {
  const int64_t width = a.width, count = width - column;
  const float* residual = a.residual;
  float* out = a.out;
  for (int64_t r = 0, at = row * width + column; r < rows; ++r, at += width) {
    const Vec y = sums[r][vector];
    store_first(out + at, residual ? y + load_first(residual + at, count) : y, count);
  }
}

#if FOR_ZEN_4_AND_LATER
// Writes the first vector of each of one tile's rows, in bf16.
void write_rounded(const RoundedRows& out, int64_t row, int64_t rows, int64_t panel,
                   const PanelRow* sums) {
  constexpr int kSlabs = kLanes / kCompressedSlab, kSlabBytes = 2 * kCompressedSlab;
  const int64_t stride = out.slab_stride();
  char* to = out.row(row) + panel * kSlabs * stride;
  for (int64_t r = 0; r < rows; ++r, to += kSlabBytes) {
    RoundedRows::store_across<kSlabBytes, 2 * kLanes>(to, stride,
                                                      Bf16Dot::round(sums[r][0], Vec{}));
  }
}
#endif

}  // namespace

void epilogue(const LinearArgs& a, int64_t row, int64_t rows, int64_t panel, PanelRow* sums) {
  for (int64_t r = 0; a.bias && r < rows; ++r) {
    UNROLL for (int v = 0; v < 2; ++v) sums[r][v] +=
        load(a.bias + panel * kPanelWidth + v * kLanes);
  }
  if (a.lora_delta) add_lora_delta(a, row, rows, panel, sums);
  with_activation(a.activation, [&](auto activation) {
    if (a.gated) {
      for (int64_t r = 0; r < rows; ++r) sums[r][0] = gated(sums[r][0], sums[r][1], activation);
      return;
    }
    for (int64_t r = 0; r < rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = activate(sums[r][v], activation);
    }
  });
#if FOR_ZEN_4_AND_LATER
  if (a.rounded_out) return write_rounded(*a.rounded_out, row, rows, panel, sums);
#endif
  if (a.gated) return write(a, row, rows, panel * kLanes, sums, 0);
  UNROLL for (int v = 0; v < 2; ++v) write(a, row, rows, panel * kPanelWidth + v * kLanes, sums, v);
}

}  // namespace rollserve
