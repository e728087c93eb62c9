// Prepares the activations of a product with quantised weights.
//
// They are put in the order of the weights' columns, rotated if those are, and rounded. As integers
// they have a scale for each of the weights' groups.
#include <functional>
#include <vector>

#include "quantized.h"

namespace rollserve {
namespace {

constexpr int kSlabVectors = kRotation / kLanes;

ALWAYS_INLINE Ints magnitude(Vec x) { return (Ints)x & 0x7fffffff; }  // in which NaN is the largest

ALWAYS_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

ALWAYS_INLINE float largest_lane(Ints magnitudes) {
  const int32_t bits = reduce(magnitudes, [](Ints a, Ints b) { return larger(a, b); });
  return load<float>(&bits);
}

// Copies a row into whole slabs. Returns whether a few values dwarf the rest, as a first token's do
// in some layers: the "massive activations" of attention sinks. In 8 bits, the rest of their groups
// would round to nothing.
bool read_row(const float* x, const Panels& weight, int64_t slabs, Vec* out) {
  // Times the mean magnitude. On SmolLM2-1.7B one row in 600 passes it, and 2,000 misses some.
  constexpr float kMassive = 600;
  constexpr int kAhead = 1024;  // values to prefetch, as other cores' caches hold a prompt's rows
  const Quantization& q = weight.quantization;
  int64_t length = weight.depth;
  if (q.inputs) {
    float* gathered = reinterpret_cast<float*>(out);
    length = q.columns();
    for (int64_t k = 0; k < length; ++k) gathered[k] = q.inputs[k] < 0 ? 0 : x[q.inputs[k]];
    x = gathered;
  }
  Ints top{};
  Vec totals[2] = {};
  for (int64_t first = 0; first < slabs * kRotation; first += kRotation, out += kSlabVectors) {
    Vec slab[kSlabVectors];
    UNROLL for (int v = 0; v < kSlabVectors; ++v) {
      const int64_t k = first + v * kLanes;
      prefetch(x + k + kAhead);
      slab[v] = load_first(x + k, length - k);
      top = larger(magnitude(slab[v]), top);
      totals[v % 2] += (Vec)magnitude(slab[v]);
    }
    if (q.is_rotated) hadamard(slab);
    UNROLL for (int v = 0; v < kSlabVectors; ++v) out[v] = slab[v];
  }
  return largest_lane(top) * length > kMassive * reduce(totals[0] + totals[1], std::plus<>());
}

ALWAYS_INLINE Bits evens_first(Bits quads) {
  return permute(quads, [](int i) { return (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; });
}

// Where one of a row's vectors goes.
template <class Level>
ALWAYS_INLINE char* place(const RoundedRows& rows, char* row, uint64_t vector) {
  return row + vector / kSlabVectors * rows.slab_stride() +
         vector % kSlabVectors * kLanes * sizeof(Level);
}

template <class Level>
void round_to_integers(const Vec* values, const Quantization& q, const Activations& x,
                       int64_t number) {
  const RoundedRows rows = x.rows;
  char* row = rows.row(number);
  GroupScale* scales = x.scales(number);
  // A group's dot product with levels of up to 255 has to fit in 32 bits.
  const float top_level =
      sizeof(Level) == 1 ? 127 : std::min<int64_t>(32767, (1 << 23) / q.group - 1);
  const int64_t count = q.group / kLanes, end = q.groups * count;
  const int32_t zero = q.zero;
  for (int64_t first = 0; first < end; first += count, scales += rows.tiles.length) {
    Ints top = (Ints)splat(1e-30f);
    for (int64_t i = first; i < first + count; ++i) top = larger(magnitude(values[i]), top);
    const float largest = largest_lane(top);
    const Vec factor = splat(top_level / largest);
    Bits totals{};
    for (int64_t i = first; i < first + count; ++i) {
      Bits levels = (Bits)fma(values[i], factor, splat(kRounder)) - (Bits)splat(kRounder);
      totals += levels;
      if (sizeof(Level) == 2) levels = evens_first(levels);
      store_narrowed<Level>(place<Level>(rows, row, i), (Ints)levels);
    }
    const uint32_t total = reduce(totals, std::plus<>());
    // The scale is NaN if a value was not finite, so that this reaches the output.
    const float scale = largest * (1 / top_level) + largest * 0;
    *scales = {scale, int32_t(-zero * total), scale * int32_t(total)};
  }
}

template <class Level>
void round_to_floats(const Vec* values, const RoundedRows rows, char* row) {
  for (int64_t i = 0; i < rows.slabs * kSlabVectors; i += 2) {
    char* to = place<Level>(rows, row, i);
    if (std::is_same_v<Level, float>) store(to, values[i]), store(to + sizeof(Vec), values[i + 1]);
#if HAS_BF16_DOT
    if (std::is_same_v<Level, uint16_t>) {
      store(to, Bf16Dot::round((Vec)evens_first((Bits)values[i]),
                               (Vec)evens_first((Bits)values[i + 1])));
    }
#endif
  }
}

}  // namespace

template <class Level>
Activations round_activations(const LinearArgs& a, int64_t tile_rows) {
  const Quantization& q = a.weight.quantization;
  const int64_t slabs = ceil_div(q.columns(), kRotation);
  thread_local Scratch scales;
  const Split tiles(a.rows, tile_rows);
  Activations x{RoundedRows(tiles, slabs, kRotation * sizeof(Level), rounded_inputs),
                q.groups,
                scales.reserve<GroupScale>(tiles.count * tiles.length * q.groups),
                {}};
  std::vector<char> is_massive(a.rows);
  parallel_rows(a.rows, 2 * a.weight.depth, [&](int64_t row) {
    thread_local Scratch scratch;
    Vec* values = scratch.reserve<Vec>(slabs * kSlabVectors);
    is_massive[row] = read_row(a.x + row * a.weight.depth, a.weight, slabs, values);
    if constexpr (std::is_same_v<Level, int8_t> || std::is_same_v<Level, int16_t>) {
      round_to_integers<Level>(values, q, x, row);
    } else {
      round_to_floats<Level>(values, x.rows, x.rows.row(row));
    }
  });
  for (int64_t row = 0; sizeof(Level) == 1 && row < a.rows; ++row) {
    if (is_massive[row]) x.massive.push_back(row);
  }
  return x;
}

template Activations round_activations<int8_t>(const LinearArgs&, int64_t);
template Activations round_activations<int16_t>(const LinearArgs&, int64_t);
template Activations round_activations<uint16_t>(const LinearArgs&, int64_t);
template Activations round_activations<float>(const LinearArgs&, int64_t);

}  // namespace rollserve
