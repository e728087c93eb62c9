// The linear kernel over 8-bit and 4-bit weights, with integer dot products.
//
// Activations become integers too, with a scale for each of the weights' groups: of 8 bits in mixed
// precision, where the CPU multiplies those faster, and else of 16. Sums within a group are exact,
// and groups are added in order, so neither batch mates nor the choice of instruction change them.
//
// For int8, both operands are first multiplied by a Hadamard matrix, which leaves their product as
// it was. It spreads each outlier over 64 depths, so that groups can be large: see quantize.py.
#include <functional>

#include "amx.h"
#include "panels.h"

namespace rollserve {
namespace {

template <int Width>
struct Weights {
  static constexpr bool kRotated = Width == 8;
  static constexpr int kSlab = kRotated ? kRotation : kInt4Group;  // a group is some of these
  static constexpr int kQuadBytes = sizeof(Bits) * Width / 4;      // of four depths of a panel
  static constexpr int kOffset = Width == 4 ? 8 : 0;

  // One vector's levels plus kOffset, at four depths.
  static ALWAYS_INLINE Bits bytes(const char* quad, int vector) {
    if (Width == 8) return load<Bits>(quad + vector * sizeof(Bits));
    return load<Bits>(quad) >> 4 * vector & 0x0f0f0f0f;
  }
  static int64_t group_bytes(int64_t group) { return sizeof(Bits) + group / 4 * kQuadBytes; }
};

// The ways to multiply. Each has the activations' type, and gives the weights for its step k of a
// slab, which are the levels plus its kOffset. A group's dots go from `start` to `finish`.
struct CorrectedAtStart {
  static ALWAYS_INLINE Ints start(int32_t correction) { return correction + Ints{}; }
  static ALWAYS_INLINE Ints finish(Ints dots, int32_t) { return dots; }
};

// A quad takes two steps: its depths 0 and 2, and then 1 and 3.
template <class W>
struct ByShorts : W, CorrectedAtStart {
  using Dot = ShortDot;
  using Level = int16_t;
  static ALWAYS_INLINE Bits weights(const char* slab, int64_t k, int vector) {
    typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));
    const Halves pairs = (Halves)W::bytes(slab + k / 2 * W::kQuadBytes, vector);
    return (Bits)((Shorts)(k % 2 ? pairs : pairs << 8) >> 8);
  }
};

#if HAS_BYTE_DOT
template <class W>
struct ByBytes : W, CorrectedAtStart {
  using Dot = ByteDot;
  using Level = int8_t;
  static constexpr bool kFlipsSign = !ByteDot::kSigned && W::kOffset == 0;
  static constexpr int kOffset = kFlipsSign ? 128 : W::kOffset;
  static ALWAYS_INLINE Bits weights(const char* slab, int64_t k, int vector) {
    return W::bytes(slab + k * W::kQuadBytes, vector) ^ (kFlipsSign ? 0x80808080 : 0);
  }
};
#elif HAS_NIBBLE_DOT
struct ByNibbles : Weights<4> {
  using Dot = NibbleDot;
  using Level = int8_t;
  static ALWAYS_INLINE Bits weights(const char* slab, int64_t k, int vector) {
    return bytes(slab + k * kQuadBytes, vector);
  }
  static ALWAYS_INLINE Ints start(int32_t) { return Ints{}; }
  static ALWAYS_INLINE Ints finish(Ints dots, int32_t correction) {
    return ShortDot::products((Shorts)dots, 1 + Shorts{}) + correction;
  }
};
#endif

// Multiplies kRotation values by Sylvester's Hadamard matrix, whose entries are 1 and -1.
template <int Gap = 1>
ALWAYS_INLINE void hadamard(Vec* x) {
  UNROLL for (int i = 0; i < kRotation / kLanes; ++i) {
    if constexpr (Gap < kLanes) {
      const Vec signs = (lane_numbers() & Gap) != 0 ? splat(-1) : splat(1);
      x[i] = fma(x[i], signs, swap_lanes<Gap>(x[i]));
    } else if ((i & Gap / kLanes) == 0) {
      const Vec u = x[i], v = x[i + Gap / kLanes];
      x[i] = u + v;
      x[i + Gap / kLanes] = u - v;
    }
  }
  if constexpr (2 * Gap < kRotation) hadamard<2 * Gap>(x);
}

template <class Way>
void quantize_row(const float* x, const Panels& weight, const RoundedRows& rounded, char* slab,
                  GroupScale* scales) {
  using Level = typename Way::Level;
  typedef Level Levels __attribute__((vector_size(sizeof(Level) * kLanes)));
  constexpr int kVecs = Way::kSlab / kLanes;
  const int64_t group = weight.group, count = group / kLanes;
  // A group's dot product has to fit in 32 bits.
  const float top_level =
      sizeof(Level) == 1 ? 127 : std::min<int64_t>(32767, (1 << 24) / group - 1);
  Vec values[kMaxGroup / kLanes];
  for (int64_t first = 0; first < weight.depth; first += group) {
    Vec top{}, zero_if_finite{};
    for (int64_t i = 0; i < count; i += kVecs) {
      Vec some[kVecs];
      UNROLL for (int v = 0; v < kVecs; ++v) {
        const int64_t k = first + (i + v) * kLanes;
        some[v] = load_first(x + k, weight.depth - k);
      }
      if constexpr (Way::kRotated) hadamard(some);
      UNROLL for (int v = 0; v < kVecs; ++v) {
        values[i + v] = some[v];
        top = max((Vec)((Bits)some[v] & 0x7fffffff), top);
        zero_if_finite = fma(some[v], Vec{}, zero_if_finite);
      }
    }
    const float largest = std::max(max_lane(top), 1e-30f);
    const Vec factor = splat(top_level / largest);
    Bits total{};
    for (int64_t i = 0; i < count; i += kVecs, slab += rounded.slab_stride()) {
      UNROLL for (int v = 0; v < kVecs; ++v) {
        Bits levels = (Bits)fma(values[i + v], factor, splat(kRounder)) - (Bits)splat(kRounder);
        total += levels;
        if (sizeof(Level) == 2) {
          levels = permute(levels, [](int i) { return (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; });
        }
        store(slab + v * sizeof(Levels), __builtin_convertvector((Ints)levels, Levels));
      }
    }
    // The scale is NaN if a value was not finite, so that this reaches the output.
    *scales++ = {largest / top_level + reduce(zero_if_finite, std::plus<>()),
                 int32_t(-Way::kOffset * reduce(total, std::plus<>()))};
  }
}

template <class Way, int Rows, int NumPanels>
NO_INLINE void multiply(const LinearArgs& a, const RoundedRows& x, const GroupScale* scales,
                        int64_t row, int64_t panel, Prefetch fetch) {
  constexpr int kVecs = 2 * NumPanels, kStepsPerQuad = sizeof(typename Way::Level);
  constexpr int kSteps = Way::kSlab / 4 * kStepsPerQuad;
  const int64_t panel_bytes = a.weight.panel_bytes, slabs = a.weight.group / Way::kSlab;
  const int64_t groups = x.slabs / slabs, pace = ceil_div(Way::kQuadBytes, fetch.among);
  const int64_t group_pace = ceil_div(sizeof(Bits), fetch.among);
  const char* weights = panel_start(a.weight, panel);
  const char* coming = weights + fetch.ahead;
  const char* levels = x.row(row);
  scales += row * groups;
  Vec sums[Rows][kVecs] = {};
  for (int64_t g = 0; g < groups; ++g) {
    const char* weight_scales = weights;
    weights += sizeof(Bits);
    UNROLL for (int p = 0; p < NumPanels; ++p) prefetch(coming + p * panel_bytes);
    coming += group_pace;
    Ints dots[Rows][kVecs];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVecs; ++v) {
        dots[r][v] = Way::start(Way::kOffset ? scales[r * groups + g].correction : 0);
      }
    }
    for (int64_t left = Way::kRotated ? slabs : 1; left > 0; --left, levels += x.slab_stride()) {
      // Two steps at a time, which is a quad or more, and what Arm's matrix instruction takes.
      NO_UNROLL for (int first = 0; first < kSteps; first += 2) {
        const Word* words = reinterpret_cast<const Word*>(levels) + first;
        tile<typename Way::Dot, 2>(dots, words, kSteps, [&](int64_t k, Bits* w) {
          UNROLL for (int v = 0; v < kVecs; ++v) {
            w[v] = Way::weights(weights + v / 2 * panel_bytes, k, v % 2);
          }
        });
        constexpr int kQuads = 2 / kStepsPerQuad;
        UNROLL for (int p = 0; p < NumPanels; ++p) {
          UNROLL for (int line = 0; line < kQuads * Way::kQuadBytes; line += kCacheLine) {
            prefetch(coming + p * panel_bytes + line);
          }
        }
        weights += kQuads * Way::kQuadBytes;
        coming += kQuads * pace;
      }
    }
    UNROLL for (int v = 0; v < kVecs; ++v) {
      const Vec weight_scale = widen_bf16(weight_scales + v / 2 * panel_bytes, v % 2);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const auto [scale, correction] = scales[r * groups + g];
        const Vec dot = __builtin_convertvector(Way::finish(dots[r][v], correction), Vec);
        sums[r][v] = fma(dot, weight_scale * scale, sums[r][v]);
      }
    }
    // The sums wait in memory, and leave the registers to the next group.
    asm volatile("" ::"r"(sums) : "memory");
  }
  for (int r = 0; r < Rows; ++r) {
    for (int p = 0; p < NumPanels; ++p) {
      epilogue(a, row + r, panel + p, sums[r][2 * p], sums[r][2 * p + 1]);
    }
  }
}

// Whether a few values dwarf the rest, as a first token's do in some layers: the "massive
// activations" of attention sinks. In 8 bits, the rest of their groups would round to nothing.
bool has_massive_values(const float* x, int64_t depth) {
  // Times the mean magnitude. On SmolLM2-1.7B one row in 600 passes it, and 2,000 misses some.
  constexpr float kMassive = 600;
  Vec top{}, total{};
  for (int64_t k = 0; k < depth; k += kLanes) {
    const Vec magnitude = (Vec)((Bits)load_first(x + k, depth - k) & 0x7fffffff);
    top = max(magnitude, top);
    total += magnitude;
  }
  return max_lane(top) * depth > kMassive * reduce(total, std::plus<>());
}

LinearArgs only_row(LinearArgs a, int64_t row) {
  a.rows = 1;
  a.x += row * a.weight.depth;
  a.out += row * a.width;
  if (a.residual) a.residual += row * a.width;
  if (a.lora_delta) a.lora_delta += row * a.width * (a.gated ? 2 : 1);
  return a;
}

template <class Way>
void linear_by(const LinearArgs& a) {
  constexpr bool kIsCoarse = Way::kRotated && sizeof(typename Way::Level) == 1;
  int64_t tile_rows = kTileRows;
#if HAS_AMX
  // With fewer rows, the vector instructions keep up with the memory.
  const bool on_amx = sizeof(typename Way::Level) == 1 && a.rows >= (Way::kRotated ? 4 : 7);
  if (on_amx) tile_rows = amx::kMaxRows;
#endif
  const int64_t depth = a.weight.depth, groups = ceil_div(depth, a.weight.group);
  const RoundedRows x(Split(a.rows, tile_rows), groups * a.weight.group / Way::kSlab,
                      Way::kSlab * sizeof(typename Way::Level));
  thread_local Scratch scratch;
  GroupScale* scales = scratch.reserve<GroupScale>(a.rows * groups);
  std::vector<char> is_massive(kIsCoarse ? a.rows : 0);
  parallel_rows(a.rows, 2 * depth, [&](int64_t row) {
    if (kIsCoarse) is_massive[row] = has_massive_values(a.x + row * depth, depth);
    quantize_row<Way>(a.x + row * depth, a.weight, x, x.row(row), scales + row * groups);
  });
  const auto multiply_rows = [&] {
#if HAS_AMX
    if (on_amx) return multiply_on_amx(a, x, scales);
#endif
    multiply_all(a, [&](auto rows, auto panels, auto... where) {
      multiply<Way, decltype(rows)::value, decltype(panels)::value>(a, x, scales, where...);
    });
  };
  multiply_rows();
  // Such rows are rare, so each is done again by itself, in 16 bits.
  for (int64_t row = 0; kIsCoarse && row < a.rows; ++row) {
    if (is_massive[row]) linear_by<ByShorts<Weights<8>>>(only_row(a, row));
  }
}

template <class F>
void with_format(Format format, F f) {
  return format == Format::kInt8 ? f(Weights<8>{}) : f(Weights<4>{});
}

}  // namespace

void linear_int(const LinearArgs& a) {
  with_format(a.weight.format, [&](auto format) {
    using W = decltype(format);
#if HAS_BYTE_DOT
    if (a.mixed_precision) return linear_by<ByBytes<W>>(a);
#elif HAS_NIBBLE_DOT
    if (a.mixed_precision && a.weight.format == Format::kInt4) return linear_by<ByNibbles>(a);
#endif
    linear_by<ByShorts<W>>(a);
  });
}

void embed_int(const Panels& weight, int32_t id, float* out) {
  with_format(weight.format, [&](auto format) {
    using W = decltype(format);
    const int vector = id % kPanelWidth / kLanes, lane = id % kLanes;
    const char* panel = panel_start(weight, id / kPanelWidth);
    for (int64_t first = 0; first < weight.depth; first += W::kSlab) {
      const char* group = panel + first / weight.group * W::group_bytes(weight.group);
      const char* quads = group + sizeof(Bits) + first % weight.group / 4 * W::kQuadBytes;
      Vec values[W::kSlab / kLanes];
      for (int k = 0; k < W::kSlab; ++k) {
        const uint32_t quad = W::bytes(quads + k / 4 * W::kQuadBytes, vector)[lane];
        values[k / kLanes][k % kLanes] = int8_t(quad >> k % 4 * 8) - W::kOffset;
      }
      if constexpr (W::kRotated) hadamard(values);
      for (int k = 0; k < W::kSlab; k += kLanes) {
        const Vec scaled = values[k / kLanes] * widen_bf16(group, vector)[lane];
        store_first(out + first + k, scaled, weight.depth - first - k);
      }
    }
  });
}

}  // namespace rollserve
