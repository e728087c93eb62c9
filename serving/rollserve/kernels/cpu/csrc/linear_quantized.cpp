// The linear kernel over quantised weights, whose values it never rounds.
//
// Integer levels meet integer activations: of 8 bits in mixed precision, where the CPU multiplies
// those faster, and else of 16. Sums within a group are exact, and groups are added in order, so
// neither batch mates nor the choice of instruction change them. FP8 and tables of floats meet
// activations in fp32, or in mixed precision FP8 meets bf16.
#include <vector>

#include "amx.h"
#include "quantized.h"

namespace rollserve {
namespace {

// The ways to multiply. Each has a dot product, and the activations' type as its Level. `expand`
// returns a chunk's codes in the form that it reads, which is kPieceBytes for each piece, and
// `weights` gives one vector of them for a step.
struct OnBytes {
  static constexpr int kPieceBytes = kPieceVectors * sizeof(Bits);
  static bool expands(const Quantization& q) { return q.bits != 8; }
  static constexpr auto expand = expand_to_bytes;
  static ALWAYS_INLINE Bits weights(const char* piece, int step, int vector) {
    return load<Bits>(piece + (2 * step + vector) * sizeof(Bits));
  }
  // A group's dots go from `start` to `finish`, one of which applies the correction.
  static ALWAYS_INLINE Ints start(int32_t correction) { return correction + Ints{}; }
  static ALWAYS_INLINE Ints finish(Ints dots, int32_t) { return dots; }
};

struct OnNibbles : OnBytes {
  static constexpr int kPieceBytes = OnBytes::kPieceBytes / 2;
  static bool expands(const Quantization&) { return false; }
  static ALWAYS_INLINE Bits weights(const char* piece, int step, int vector) {
    return unpack<4>(piece, 2 * step + vector);
  }
};

// A quad takes two steps: its depths 0 and 2, and then 1 and 3.
struct ByShorts : OnBytes {
  using Dot = ShortDot;
  using Level = int16_t;
  static ALWAYS_INLINE Bits weights(const char* piece, int step, int vector) {
    typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));
    const Halves pairs = (Halves)OnBytes::weights(piece, step / 2, vector);
    if (kSignedLevels) return (Bits)((Shorts)(step % 2 ? pairs : pairs << 8) >> 8);
    return (Bits)(step % 2 ? pairs >> 8 : pairs & 0xff);
  }
};

#if HAS_BYTE_DOT
template <class Codes>
struct ByBytes : Codes {
  using Dot = ByteDot;
  using Level = int8_t;
};
using ByNibbles = ByBytes<OnNibbles>;
#elif HAS_NIBBLE_DOT
struct ByNibbles : OnNibbles {
  using Dot = NibbleDot;
  using Level = int8_t;
  static ALWAYS_INLINE Ints start(int32_t) { return Ints{}; }
  static ALWAYS_INLINE Ints finish(Ints dots, int32_t correction) {
    return ShortDot::products((Shorts)dots, 1 + Shorts{}) + correction;
  }
};
#endif

struct ByFloats {
  using Dot = Fp32Dot;
  using Level = float;
  static constexpr int kPieceBytes = 4 * OnBytes::kPieceBytes;
  static bool expands(const Quantization&) { return true; }
  static constexpr auto expand = expand_to_floats;
  static ALWAYS_INLINE Bits weights(const char* piece, int step, int vector) {
    return OnBytes::weights(piece, step, vector);
  }
};

#if HAS_BF16_DOT
struct ByBf16 : ByFloats {
  using Dot = Bf16Dot;
  using Level = uint16_t;
  static constexpr int kPieceBytes = 2 * OnBytes::kPieceBytes;
  static void expand(const Quantization&, const char* from, int64_t pieces, Bits* to) {
    expand_to_bf16(from, pieces, to);
  }
};
#endif

// Where a thread expands chunks. A job's first tile leaves its whole panel for the later ones. A
// lone tile uses the same place for each chunk, which so stays in L1.
struct Expanded {
  GroupFactors* factors;
  char* codes;

  Expanded(int64_t groups, int64_t group_bytes) {
    thread_local Scratch scratch;
    char* memory = scratch.reserve<char>(groups * (sizeof(GroupFactors) + group_bytes));
    factors = reinterpret_cast<GroupFactors*>(memory);
    codes = memory + groups * sizeof(GroupFactors);
  }
};

// The sums wait in memory, and leave the registers to the dots.
ALWAYS_INLINE void keep_in_memory(Vec& sum) { asm volatile("" : "+m"(sum)); }

// Adds one group's dots, scaled, to the sums.
template <class Way, int Rows, int Vecs>
ALWAYS_INLINE void add_group(Vec (&sums)[Rows][Vecs], typename Way::Dot::Sums (&dots)[Rows][Vecs],
                             const GroupFactors* const (&factors)[Vecs / 2], int64_t g,
                             const GroupScale* scales) {
  UNROLL for (int v = 0; v < Vecs; ++v) {
    const Vec weight_scale = factors[v / 2][g].scales[v % 2];
    UNROLL for (int r = 0; r < Rows; ++r) {
      if constexpr (std::is_same_v<typename Way::Dot::Sums, Vec>) {
        sums[r][v] = fma(dots[r][v], weight_scale, sums[r][v]);
      } else {
        const Vec dot = __builtin_convertvector(Way::finish(dots[r][v], scales[r].correction), Vec);
        sums[r][v] = fma(dot, weight_scale * scales[r].scale, sums[r][v]);
      }
      keep_in_memory(sums[r][v]);
    }
  }
}

// Adds what a chunk's offsets give, each of which multiplies the sum of its group's activations.
template <int Rows, int Vecs>
NO_INLINE void add_offsets(Vec (&sums)[Rows][Vecs], const GroupFactors* const* factors,
                           int64_t groups, const GroupScale* scales, int64_t stride) {
  Vec own[Rows][Vecs];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vecs; ++v) own[r][v] = sums[r][v];
  }
  NO_UNROLL for (int64_t g = 0; g < groups; ++g, scales += stride) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vecs; ++v) {
        own[r][v] = fma(factors[v / 2][g].offsets[v % 2], splat(scales[r].sum), own[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = own[r][v];
  }
}

template <class Way, int Rows, int NumPanels, class Fetch>
NO_INLINE void multiply(const LinearArgs& a, const Activations& x, int64_t row, int64_t panel,
                        Fetch fetch) {
  constexpr int kVecs = 2 * NumPanels, kLevelBytes = sizeof(typename Way::Level);
  constexpr int kSlabWords = kRotation * kLevelBytes / 4, kPairs = kPiece * kLevelBytes / 8;
  // The bytes of weights that a pair of steps reads, and the most that they take in the panel.
  constexpr int kPairBytes = Way::kPieceBytes / kPairs;
  constexpr int kStoredBytes = std::min(Way::kPieceBytes, OnBytes::kPieceBytes) / kPairs;
  const Quantization& q = a.weight.quantization;
  const int64_t groups = q.groups, pieces = q.group / kPiece, per_chunk = q.groups_per_chunk();
  const int64_t panel_bytes = a.weight.panel_bytes, slab_stride = x.rows.slab_stride();
  const bool expands = Way::expands(q), is_shared = fetch.among > 1;
  const int64_t group_bytes = pieces * Way::kPieceBytes, chunk_bytes = q.chunk_bytes();
  const Expanded expanded(is_shared ? groups : NumPanels * per_chunk, expands ? group_bytes : 0);

  const char* chunk = panel_start(a.weight, panel);
  const char* coming = chunk + fetch.ahead;
  if (!is_shared && expands) coming += chunk_bytes;
  const int64_t pace = ceil_div(q.bits * sizeof(Bits), kPairs * fetch.among);
  const int64_t header_pace = ceil_div(q.header_bytes, fetch.among);
  const int64_t run = std::min<int64_t>(q.group, kRotation), runs = q.group / run;
  const char* levels = x.rows.row(row);
  const GroupScale* scales = x.scales(row);
  const int64_t stride = x.group_stride();
  Vec sums[Rows][kVecs];
  // An initialiser would become a string instruction, which is slow.
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kVecs; ++v) sums[r][v] = Vec{}, keep_in_memory(sums[r][v]);
  }
  uint64_t column = 0;
  for (int64_t first = 0; first < groups; first += per_chunk, chunk += chunk_bytes) {
    const int64_t count = std::min(per_chunk, groups - first);
    const GroupFactors* factors[NumPanels];
    const char* weights[NumPanels];
    UNROLL for (int p = 0; p < NumPanels; ++p) {
      const int64_t place = is_shared ? first : p * per_chunk;
      const char *own = chunk + p * panel_bytes, *stored = own + q.header_bytes;
      char* codes = expanded.codes + place * group_bytes;
      if (fetch.is_first) expand_factors(q, own, count, expanded.factors + place);
      if (fetch.is_first && expands) Way::expand(q, stored, count * pieces, (Bits*)codes);
      factors[p] = expanded.factors + place;
      weights[p] = expands ? codes : stored;
      for (int64_t line = 0; line < header_pace; line += kCacheLine) {
        fetch.line(coming + p * panel_bytes + line);
      }
    }
    coming += header_pace;
    for (int64_t g = 0; g < count; ++g, scales += stride) {
      typename Way::Dot::Sums dots[Rows][kVecs] = {};
      if constexpr (std::is_same_v<typename Way::Dot::Sums, Ints>) {
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints start = Way::start(scales[r].correction);
          UNROLL for (int v = 0; v < kVecs; ++v) dots[r][v] = start;
        }
      }
      // A run is the part of a group that lies in one slab.
      for (int64_t left = runs; left > 0; --left, column += run) {
        const char* slab = levels + column / kRotation * slab_stride;
        const Word* words = reinterpret_cast<const Word*>(slab + column % kRotation * kLevelBytes);
        const Word* end = words + run * kLevelBytes / 4;
        // Two steps at a time, which is what Arm's matrix instruction takes.
        do {
          tile<typename Way::Dot, 2>(dots, words, kSlabWords, [&](int64_t k, Bits* w) {
            UNROLL for (int v = 0; v < kVecs; ++v) w[v] = Way::weights(weights[v / 2], k, v % 2);
          });
          UNROLL for (int p = 0; p < NumPanels; ++p) {
            UNROLL for (int line = 0; line < kStoredBytes; line += kCacheLine) {
              if (line == 0 || Rows < kTileRows || pace > kCacheLine)
                fetch.line(coming + p * panel_bytes + line);
            }
            weights[p] += kPairBytes;
          }
          coming += pace;
          words += 2;
        } while (words != end);
      }
      add_group<Way>(sums, dots, factors, g, scales);
    }
    if (q.has_offsets()) add_offsets(sums, factors, count, scales - count * stride, stride);
  }
  epilogue(a, row, panel, sums);
}

// Computes every row, and returns those whose activations the way's 8 bits could not hold.
template <class Way>
std::vector<int64_t> linear_by(const LinearArgs& a) {
  const Activations x = round_activations<typename Way::Level>(a, kTileRows);
  multiply_all(a, [&](auto rows, auto panels, auto... where) {
    multiply<Way, decltype(rows)::value, decltype(panels)::value>(a, x, where...);
  });
  return x.massive;
}

// As `linear_by`, in the fastest way that this CPU has for such weights.
std::vector<int64_t> linear_in_mixed_precision(const LinearArgs& a) {
  const Quantization& q = a.weight.quantization;
#if HAS_BF16_DOT
  if (q.codes == Codes::kFp8) return linear_by<ByBf16>(a);
#endif
  if (!q.has_integer_levels()) return linear_by<ByFloats>(a);
#if HAS_AMX
  // With fewer rows, the vector instructions keep up with the memory.
  if (a.rows >= (q.group >= kRotation ? 4 : 7)) {
    const Activations x = round_activations<int8_t>(a, amx::kMaxRows);
    multiply_quantized_on_amx(a, x);
    return x.massive;
  }
#endif
#if HAS_BYTE_DOT || HAS_NIBBLE_DOT
  if (q.codes == Codes::kIntegers && q.bits == 4) return linear_by<ByNibbles>(a);
#endif
#if HAS_BYTE_DOT
  return linear_by<ByBytes<OnBytes>>(a);
#else
  return linear_by<ByShorts>(a);
#endif
}

LinearArgs only_row(LinearArgs a, int64_t row) {
  a.rows = 1;
  a.x += row * a.weight.depth;
  a.out += row * a.width;
  if (a.residual) a.residual += row * a.width;
  if (a.lora_delta) a.lora_delta += row * a.width * (a.gated ? 2 : 1);
  return a;
}

// Writes one output's weights for the groups of a chunk.
void read_chunk(const Quantization& q, const char* chunk, int64_t groups, int column, float* out) {
  const int vector = column / kLanes, lane = column % kLanes;
  const int64_t pieces = groups * q.group / kPiece;
  const Expanded expanded(groups, q.group / kPiece * ByFloats::kPieceBytes);
  Bits* words = reinterpret_cast<Bits*>(expanded.codes);
  expand_factors(q, chunk, groups, expanded.factors);
  (q.has_integer_levels() ? expand_to_bytes : expand_to_floats)(q, chunk + q.header_bytes, pieces,
                                                                words);
  for (int64_t k = 0; k < groups * q.group; ++k) {
    const GroupFactors& factors = expanded.factors[k / q.group];
    if (q.has_integer_levels()) {
      const uint8_t byte = words[k / 4 * 2 + vector][lane] >> k % 4 * 8;
      out[k] = (kSignedLevels ? int8_t(byte) : byte) - q.zero;
    } else {
      out[k] = ((Vec)words[2 * k + vector])[lane];
    }
    out[k] *= factors.scales[vector][lane];
    if (q.has_offsets()) out[k] += factors.offsets[vector][lane];
  }
}

}  // namespace

void linear_quantized(const LinearArgs& a) {
  if (!a.mixed_precision) {
    a.weight.quantization.has_integer_levels() ? linear_by<ByShorts>(a) : linear_by<ByFloats>(a);
    return;
  }
  // Massive rows are rare, so each is done again by itself, in 16 bits.
  for (const int64_t row : linear_in_mixed_precision(a)) linear_by<ByShorts>(only_row(a, row));
}

void embed_quantized(const Panels& weight, int32_t id, float* out) {
  const Quantization& q = weight.quantization;
  thread_local Scratch scratch;
  float* columns = scratch.reserve<float>(q.columns());
  const char* chunk = panel_start(weight, id / kPanelWidth);
  for (int64_t g = 0; g < q.groups; g += q.groups_per_chunk(), chunk += q.chunk_bytes()) {
    const int64_t count = std::min(q.groups_per_chunk(), q.groups - g);
    read_chunk(q, chunk, count, id % kPanelWidth, columns + g * q.group);
  }
  for (int64_t k = 0; q.is_rotated && k < q.columns(); k += kRotation) {
    hadamard(reinterpret_cast<Vec*>(columns + k));
  }
  for (int64_t k = 0; k < q.columns(); ++k) {
    const int64_t input = q.inputs ? q.inputs[k] : k;
    if (input >= 0 && input < weight.depth) out[input] = columns[k];
  }
}

}  // namespace rollserve
