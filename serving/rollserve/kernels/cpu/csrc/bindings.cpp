// The kernels' Python bindings. Every size and index is checked here, before its kernel is
// queued, so that a caller's mistake is a ValueError and never a stray write. Arrays of indices are
// not copied, and must stay as they are until the stream has run. A replay checks them again.
//
// An op is a few numbers and counted references to arrays. A queued kernel keeps a copy of its op.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <utility>

#include "dot.h"
#include "instruction_sets.h"
#include "kernels.h"
#include "pool.h"
#include "stream.h"

namespace nb = nanobind;

namespace rollserve {
namespace {

template <class T, int Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;
template <int Dims>
using Floats = Array<float, Dims>;
template <int Dims>
using MaybeFloats = std::optional<Floats<Dims>>;
using Indices = Array<int32_t, 1>;
using Bytes = Array<uint8_t, 2>;
using NumPy = nb::ndarray<nb::numpy, float>;

#define REQUIRE(condition) \
  if (!(condition)) throw nb::value_error("kernel arguments must satisfy " #condition)

template <class A>
int64_t dim(const A& array, int axis) {
  return array.shape(axis);
}

template <class A>
const float* data_or_null(const std::optional<A>& array) {
  return array ? array->data() : nullptr;
}

// The length of the shortest array that all these are indices of.
template <class A>
int64_t reach(const A& indices) {
  if (indices.size() == 0) return 0;
  const auto [least, most] = std::minmax_element(indices.data(), indices.data() + indices.size());
  REQUIRE(*least >= 0);
  return *most + int64_t{1};
}

const float* hold_residual(Stream& stream, const Rows* residual, const Rows& out) {
  REQUIRE(!residual || (residual->count == out.count && residual->width == out.width));
  return residual ? stream.hold(*residual) : nullptr;
}

#if HAS_BF16_DOT
constexpr bool kHasBf16 = true;
#else
constexpr bool kHasBf16 = false;
#endif

// Names the instruction that mixed precision uses on weights of this many bits, if there is one.
std::optional<std::string> mixed_instruction([[maybe_unused]] int bits) {
#if HAS_AMX
  return "AMX";
#elif HAS_BYTE_DOT
  if (bits < 16) return !ByteDot::kSigned ? "VNNI" : ByteDot::kHas2x2 ? "i8mm" : "dotprod";
  if (kHasBf16) return "BF16";
#elif HAS_NIBBLE_DOT
  if (bits == 4) return "vpmaddubsw";
#endif
  return std::nullopt;
}

// Whether a compressed panel of this size holds its 12 bits for each weight, and a header.
bool has_room(int64_t panel_bytes, int64_t depth) {
  return panel_bytes >= 3 * kLanes * depth + kCacheLine && panel_bytes % kCacheLine == 0;
}

#if COMPRESSES_BF16
constexpr bool kCompresses = true;

Panels bf16_panels(const Bytes& plain) {
  const int64_t depth = dim(plain, 1) / (4 * kLanes);
  REQUIRE(plain.size() > 0 && dim(plain, 1) % (4 * kLanes * kBf16Slab) == 0);
  return {plain.data(), Format::kBf16, dim(plain, 0), depth, dim(plain, 1), 0};
}

void compress_into(const Bytes& plain, const Bytes& out) {
  const Panels panels = bf16_panels(plain);
  REQUIRE(dim(out, 0) == panels.count && has_room(dim(out, 1), panels.depth));
  compress(panels, reinterpret_cast<char*>(out.data()), dim(out, 1));
}
#else
constexpr bool kCompresses = false;
#endif

struct Linear {
  Bytes weight;
  int format;
  int64_t width, depth, group;
  MaybeFloats<2> bias;
  int activation;
  bool gated;

  Panels panels() const {
    const Format kind = Format(format);
    const int64_t count = dim(weight, 0);
    REQUIRE(format >= 0 && kind <= Format::kInt4 && depth > 0);
    REQUIRE(kind != Format::kInt4 || group == kInt4Group);
    REQUIRE(kind != Format::kInt8 || (group > 0 && group % kRotation == 0 && group <= kMaxGroup));
    if (kind == Format::kCompressed) {
      REQUIRE(kCompresses && depth % kBf16Slab == 0 && has_room(dim(weight, 1), depth));
    } else {
      REQUIRE(dim(weight, 1) == 2 * kLanes * bytes_per_output());
    }
    REQUIRE(count == ceil_div(width, gated ? kLanes : 2 * kLanes));
    REQUIRE(!bias || int64_t(bias->size()) == count * 2 * kLanes);
    return {weight.data(), kind, count, depth, dim(weight, 1), group};
  }

  int64_t bytes_per_output() const {
    switch (Format(format)) {
      case Format::kFp32:
        return 4 * depth;
      case Format::kFp16:
        return 2 * depth;
      case Format::kBf16:
        return 2 * round_up(depth, kBf16Slab);
      default:
        return ceil_div(depth, group) * (2 + (Format(format) == Format::kInt8 ? group : group / 2));
    }
  }

  // Returns the kernel's arguments, but for those that differ from call to call.
  LinearArgs args() const {
    return {nullptr, panels(), data_or_null(bias), Activation(activation), gated, nullptr, nullptr,
            0,       width};
  }

  Rows call(Stream& stream, const Rows& x, const Rows* residual, const Rows* lora_delta,
            bool mixed_precision) const {
    REQUIRE(x.width == depth);
    REQUIRE(!lora_delta ||
            (lora_delta->count == x.count && lora_delta->width == width * (gated ? 2 : 1)));
    const Rows out = stream.output(x.count, width);
    LinearArgs args = this->args();
    args.x = stream.hold(x);
    args.residual = hold_residual(stream, residual, out);
    args.out = out.data();
    args.rows = x.count;
    args.lora_delta = lora_delta ? stream.hold(*lora_delta) : nullptr;
    args.mixed_precision = mixed_precision;
    stream.add([args, op = *this] { linear(args); });
    return out;
  }

  Rows lookup(Stream& stream, Indices ids) const {
    REQUIRE(!gated);
    stream.check([ids, width = width] { REQUIRE(reach(ids) <= width); });
    const Rows out = stream.output(ids.size(), depth);
    stream.add([ids, weight = panels(), to = out.data(), op = *this] {
      embed(weight, ids.data(), ids.size(), to);
    });
    return out;
  }
};

class BlockDiagonal {
 public:
  explicit BlockDiagonal(const std::vector<Linear>& blocks) {
    REQUIRE(!blocks.empty());
    std::vector<LinearArgs> args;
    for (const Linear& block : blocks) {
      REQUIRE(block.depth == blocks[0].depth && block.width == blocks[0].width);
      args.push_back(block.args());
    }
    arrays_ = std::make_shared<Arrays>(Arrays{blocks, std::move(args)});
  }

  Rows call(Stream& stream, const Rows& x, bool mixed_precision) const {
    const int64_t count = arrays_->blocks.size();
    REQUIRE(x.width == count * arrays_->blocks[0].depth);
    const Rows out = stream.output(x.count, count * arrays_->blocks[0].width);
    stream.add([=, arrays = arrays_, from = stream.hold(x), rows = x.count, to = out.data()] {
      block_diagonal(arrays->args.data(), count, from, rows, mixed_precision, to);
    });
    return out;
  }

 private:
  struct Arrays {
    std::vector<Linear> blocks;
    std::vector<LinearArgs> args;
  };
  std::shared_ptr<const Arrays> arrays_;
};

class Experts {
 public:
  using Layers = std::vector<std::tuple<Linear, Linear>>;

  Experts(const Layers& layers, int64_t top_k, bool is_sigmoid, bool renormalise,
          bool weighs_inputs, float scale, int64_t groups, int64_t top_groups, MaybeFloats<1> bias,
          MaybeFloats<1> scales)
      : routing_{top_k,  is_sigmoid, renormalise,        weighs_inputs,       scale,
                 groups, top_groups, data_or_null(bias), data_or_null(scales)} {
    const int64_t count = layers.size();
    REQUIRE(count > 0 && groups > 0 && count % groups == 0 && (!bias || dim(*bias, 0) == count));
    REQUIRE(top_groups == groups || (top_groups < groups && count >= 2 * groups));
    REQUIRE(!scales || dim(*scales, 0) == count);
    REQUIRE(top_k > 0 && top_k <= count / groups * top_groups);
    const auto& [first_up, first_down] = layers[0];
    std::vector<Expert> experts;
    for (const auto& [up, down] : layers) {
      REQUIRE(up.depth == first_down.width && up.width == first_up.width);
      REQUIRE(down.depth == first_up.width && down.width == first_down.width);
      REQUIRE(up.gated == first_up.gated && down.gated == first_down.gated);
      experts.push_back({up.args(), down.args()});
    }
    arrays_ = std::make_shared<Arrays>(Arrays{layers, bias, scales, std::move(experts)});
  }

  Rows call(Stream& stream, const Rows& x, const Rows& logits, const Rows* residual,
            bool mixed_precision) const {
    const std::vector<Expert>& experts = arrays_->experts;
    REQUIRE(x.width == experts[0].down.width);
    REQUIRE(logits.count == x.count && logits.width == int64_t(experts.size()));
    const Rows out = stream.output(x.count, x.width);
    const ExpertsArgs args{stream.hold(x),
                           stream.hold(logits),
                           hold_residual(stream, residual, out),
                           out.data(),
                           x.count,
                           experts.data(),
                           logits.width,
                           routing_,
                           mixed_precision};
    stream.add([args, op = *this] { mixture_of_experts(args); });
    return out;
  }

 private:
  // These are shared, since every queued kernel would otherwise copy hundreds of references.
  struct Arrays {
    Layers layers;
    MaybeFloats<1> bias, scales;
    std::vector<Expert> experts;
  };
  std::shared_ptr<const Arrays> arrays_;
  Routing routing_;
};

struct Norm {
  Floats<1> weight;
  MaybeFloats<1> bias;
  float eps;
  bool centre;

  NormWeights weights() const {
    REQUIRE(weight.size() > 0 && (!bias || bias->size() == weight.size()));
    return {weight.data(), data_or_null(bias), eps, centre, dim(weight, 0)};
  }

  Rows call(Stream& stream, const Rows& x, const Rows* residual) const {
    REQUIRE(x.width == dim(weight, 0));
    const Rows out = stream.output(x.count, x.width);
    const NormArgs args{stream.hold(x), weights(), hold_residual(stream, residual, out), out.data(),
                        x.count};
    stream.add([args, op = *this] { norm(args); });
    return out;
  }
};

// Where a step's tokens belong.
struct Batch {
  Indices positions, rope_rows, slot_mapping, cu_seqlens_q;
  Array<int32_t, 2> block_tables;

  // How long the arrays must be that its indices point into. Each layer compares its own with them.
  struct Extents {
    int64_t blocks, rope_rows;
  };
  std::shared_ptr<Extents> extents = std::make_shared<Extents>();

  // Checks the batch by itself, and measures its extents: once in a stream, for all the layers.
  void check_in(Stream& stream) const {
    stream.check_once(extents.get(), [*this] {
      const int64_t tokens = dim(positions, 0), sequences = dim(block_tables, 0);
      REQUIRE(dim(slot_mapping, 0) == tokens && dim(rope_rows, 0) == tokens);
      REQUIRE(dim(cu_seqlens_q, 0) == sequences + 1);
      const int32_t* cu = cu_seqlens_q.data();
      REQUIRE(cu[0] == 0 && cu[sequences] == tokens && std::is_sorted(cu, cu + sequences + 1));
      for (int64_t s = 0; s < sequences; ++s) {
        REQUIRE(std::is_sorted(positions.data() + cu[s], positions.data() + cu[s + 1]));
      }
      REQUIRE(reach(positions) <= dim(block_tables, 1) * kBlockSize);
      *extents = {std::max(reach(block_tables), ceil_div(reach(slot_mapping), kBlockSize)),
                  reach(rope_rows)};
    });
  }
};

struct Attention {
  Array<uint32_t, 3> pages;
  bool is_bf16;
  int64_t heads, head_dim;
  float clip;
  std::optional<Norm> query_norm, key_norm;
  MaybeFloats<3> cos_sin;
  bool interleaved;
  MaybeFloats<1> alibi_slopes;
  bool alibi_in_bf16;
  float scale, softcap;
  int32_t window;
  MaybeFloats<1> sinks;
  bool is_chunked;
  std::tuple<float, int32_t, int32_t> temperature;
  std::optional<Norm> value_norm;
  bool only_queries;

  Cache cache() const {
    const Cache cache{pages.data(), dim(pages, 1), head_dim, is_bf16, round_up(head_dim, kLanes)};
    REQUIRE(head_dim > 0 && heads > 0 && cache.kv_heads > 0 && heads % cache.kv_heads == 0);
    REQUIRE(dim(pages, 2) == 2 * cache.half_page() && (!is_bf16 || kHasBf16));
    return cache;
  }

  NormWeights head_norm(const std::optional<Norm>& norm, int64_t count) const {
    const NormWeights weights = norm ? norm->weights() : NormWeights{};
    REQUIRE(!norm || count * head_dim % weights.width == 0);
    return weights;
  }

  Rows call(Stream& stream, const Rows& qkv, const Batch& batch) const {
    const Cache cache = this->cache();
    const int64_t tokens = qkv.count, pairs = cos_sin ? dim(*cos_sin, 2) : 0;
    const int64_t sequences = dim(batch.block_tables, 0), max_blocks = dim(batch.block_tables, 1);
    REQUIRE(qkv.width == (heads + (only_queries ? 0 : 2 * cache.kv_heads)) * head_dim);
    REQUIRE(window >= 0);
    REQUIRE(dim(batch.positions, 0) == tokens);
    batch.check_in(stream);
    REQUIRE(!cos_sin || (dim(*cos_sin, 1) == 2 && 2 * pairs <= head_dim));
    stream.check([extents = batch.extents, op = *this] {
      REQUIRE(extents->blocks <= dim(op.pages, 0));
      REQUIRE(!op.cos_sin || extents->rope_rows <= dim(*op.cos_sin, 0));
    });
    REQUIRE(!alibi_slopes || dim(*alibi_slopes, 0) == heads);
    REQUIRE(!sinks || dim(*sinks, 0) == heads);
    const auto [strength, period, offset] = temperature;
    REQUIRE((!is_chunked || window > 0) && period > 0 && (offset == 0 || offset == 1));
    const Rows out = stream.output(tokens, heads * head_dim);
    const WriteArgs write{stream.hold(qkv),
                          cache,
                          batch.rope_rows.data(),
                          batch.slot_mapping.data(),
                          clip,
                          head_norm(query_norm, heads),
                          head_norm(key_norm, cache.kv_heads),
                          data_or_null(cos_sin),
                          pairs,
                          interleaved,
                          tokens,
                          heads,
                          head_norm(value_norm, cache.kv_heads),
                          only_queries};
    const AttentionArgs read{qkv.data(),
                             cache,
                             batch.positions.data(),
                             batch.cu_seqlens_q.data(),
                             batch.block_tables.data(),
                             data_or_null(alibi_slopes),
                             alibi_in_bf16,
                             scale,
                             softcap,
                             window,
                             out.data(),
                             sequences,
                             max_blocks,
                             heads,
                             data_or_null(sinks),
                             is_chunked,
                             {strength, period, offset},
                             only_queries};
    stream.add([write, read, batch, op = *this] {
      rotate_and_cache(write);
      attention(read);
    });
    return out;
  }
};

struct RecurrentOp {
  bool is_delta;
  int64_t key_heads, key_dim, heads, head_dim;
  Floats<2> conv_weight;
  Floats<1> conv_bias, decay_rates, step_bias, skip, norm_weight;
  float eps;

  Recurrent layer() const {
    const Recurrent r{is_delta,
                      key_heads,
                      key_dim,
                      heads,
                      head_dim,
                      dim(conv_weight, 0),
                      conv_weight.data(),
                      conv_bias.data(),
                      decay_rates.data(),
                      step_bias.data(),
                      skip.data(),
                      norm_weight.data(),
                      eps};
    REQUIRE(key_heads > 0 && key_dim > 0 && heads > 0 && head_dim > 0 && heads % key_heads == 0);
    REQUIRE(r.taps > 0 && dim(conv_weight, 1) == r.conv_width());
    REQUIRE(dim(conv_bias, 0) == r.conv_width() && dim(norm_weight, 0) == r.out_width());
    REQUIRE(dim(decay_rates, 0) == heads && dim(step_bias, 0) == heads && dim(skip, 0) == heads);
    return r;
  }

  Rows call(Stream& stream, const Rows& x, Array<int32_t, 2> spans, Floats<2> slots) const {
    const Recurrent r = layer();
    REQUIRE(x.width == r.in_width() && dim(slots, 1) == r.slot_size());
    REQUIRE(dim(spans, 1) * sizeof(int32_t) == sizeof(StateSpan));
    const auto* first = reinterpret_cast<const StateSpan*>(spans.data());
    stream.check([spans, first, rows = x.count, num_slots = dim(slots, 0)] {
      const auto is_slot = [&](int32_t slot) { return slot >= 0 && slot < num_slots; };
      int64_t total = 0;
      for (const StateSpan* s = first; s != first + dim(spans, 0); total += s++->length) {
        REQUIRE(s->row >= 0 && s->length > 0 && s->length <= rows - s->row);
        REQUIRE(is_slot(s->slot) && (s->source == -1 || is_slot(s->source)));
        REQUIRE(s->num_replayed >= 0 && s->num_replayed <= kMaxUncommitted);
        REQUIRE(s->source == s->slot || (s->num_replayed == 0 && s->num_committed > 0));
        REQUIRE(s->num_committed >= 0 && s->num_committed <= s->length);
        const int64_t kept = s->num_committed ? -s->num_committed : s->num_replayed;
        REQUIRE(kept + s->length <= kMaxUncommitted);
        for (const auto [after, slot] : s->snapshots) {
          REQUIRE(after == 0 || (after > 0 && after <= s->length && is_slot(slot)));
        }
      }
      REQUIRE(total == rows);
    });
    const Rows out = stream.output(x.count, r.out_width());
    const RecurrentArgs args{r, stream.hold(x), first, dim(spans, 0), slots.data(), out.data()};
    stream.add([args, spans, slots, op = *this] { recurrent(args); });
    return out;
  }
};

Rows multiply_rows(Stream& stream, const Rows& x, const Rows& factors, const Rows* residual) {
  REQUIRE(factors.count == x.count || factors.count == 1);
  REQUIRE(factors.width == x.width || factors.width == 1);
  const Rows out = stream.output(x.count, x.width);
  const MultiplyArgs args{stream.hold(x),
                          stream.hold(factors),
                          hold_residual(stream, residual, out),
                          out.data(),
                          x.count,
                          x.width,
                          factors.width == 1,
                          factors.count == 1 ? 0 : factors.width};
  stream.add([args] { multiply(args); });
  return out;
}

Rows columns(Stream& stream, const Rows& x, int64_t start, int64_t end) {
  REQUIRE(start >= 0 && start <= end && end <= x.width);
  const Rows out = stream.output(x.count, end - start);
  stream.add([=, from = stream.hold(x), to = out.data(), rows = x.count, width = x.width] {
    for (int64_t row = 0; row < rows; ++row) {
      std::copy(from + row * width + start, from + row * width + end, to + row * (end - start));
    }
  });
  return out;
}

Rows concatenate(Stream& stream, const std::vector<Rows>& parts) {
  REQUIRE(!parts.empty());
  int64_t total = 0;
  for (const Rows& part : parts) {
    REQUIRE(part.count == parts[0].count);
    total += part.width;
  }
  const Rows out = stream.output(parts[0].count, total);
  int64_t column = 0;
  for (const Rows& part : parts) {
    stream.add(
        [=, from = stream.hold(part), to = out.data(), rows = part.count, width = part.width] {
          for (int64_t row = 0; row < rows; ++row) {
            std::copy_n(from + row * width, width, to + row * total + column);
          }
        });
    column += part.width;
  }
  return out;
}

Rows select(Stream& stream, const Rows& x, Indices rows) {
  stream.check([rows, count = x.count] { REQUIRE(reach(rows) <= count); });
  const Rows out = stream.output(rows.size(), x.width);
  stream.add([rows, width = x.width, from = stream.hold(x), to = out.data()] {
    for (size_t i = 0; i < rows.size(); ++i)
      std::copy_n(from + rows(i) * width, width, to + i * width);
  });
  return out;
}

Rows zeros(Stream& stream, int64_t count, int64_t width) {
  REQUIRE(count >= 0 && width >= 0);
  const Rows out = stream.output(count, width);
  stream.add([to = out.data(), size = count * width] { std::fill_n(to, size, 0.f); });
  return out;
}

void scatter(Stream& stream, const Rows& x, Indices rows, const Rows& into) {
  REQUIRE(dim(rows, 0) == x.count && x.width == into.width && x.buffer != into.buffer);
  stream.check([rows, count = into.count] { REQUIRE(reach(rows) <= count); });
  stream.add([rows, width = x.width, from = stream.hold(x), to = stream.hold(into)] {
    for (size_t i = 0; i < rows.size(); ++i)
      std::copy_n(from + i * width, width, to + rows(i) * width);
  });
}

Rows copy_of(Floats<2> array) {
  const Rows rows{dim(array, 0), dim(array, 1)};
  std::copy_n(array.data(), array.size(), rows.data());
  return rows;
}

// Runs all that is queued, and gives a view of the rows.
NumPy result(Stream& stream, const Rows& rows) {
  const Stream queued = std::exchange(stream, {});
  {
    nb::gil_scoped_release unlocked;
    queued.run();
  }
  return NumPy(rows.data(), {size_t(rows.count), size_t(rows.width)}, nb::find(rows));
}

// The kernels that were queued on a stream, which keep their buffers and can run again and again.
struct Recording {
  std::shared_ptr<const Stream> stream;
};

using ParamsTuple = std::tuple<double, int64_t, double, double, double, bool>;

// Runs at once, and returns a (token, log-probability) for each of the rows.
nb::list sample_rows(Array<const float, 2> logits, const std::vector<int32_t>& rows,
                     const std::vector<ParamsTuple>& tuples) {
  REQUIRE(dim(logits, 1) > 0 && rows.size() == tuples.size());
  for (const int32_t row : rows) REQUIRE(row >= 0 && row < dim(logits, 0));
  std::vector<SampleParams> params;
  for (const auto& [temperature, top_k, top_p, min_p, uniform, wants_logprob] : tuples) {
    REQUIRE(temperature >= 0 && top_p >= 0 && min_p <= 1 && uniform >= 0 && uniform < 1);
    params.push_back({temperature, top_k, top_p, min_p, uniform, wants_logprob});
  }
  std::vector<Sampled> out(rows.size());
  {
    // Taking the GIL back can cost a wait of milliseconds, which one row is not worth.
    std::optional<nb::gil_scoped_release> unlocked;
    if (rows.size() > 1) unlocked.emplace();
    sample({logits.data(), dim(logits, 1), rows.data(), params.data(), int64_t(rows.size()),
            out.data()});
  }
  nb::list results;
  for (const auto& [token, logprob] : out) results.append(nb::make_tuple(token, logprob));
  return results;
}

}  // namespace
}  // namespace rollserve

#define EXPANDED_MODULE(name, variable) NB_MODULE(name, variable)

EXPANDED_MODULE(MODULE_NAME, m) {
  using namespace rollserve;
  using std::optional;
  using namespace nb::literals;

  nb::set_leak_warnings(false);  // the engine's thread holds its model until the process ends
  m.attr("LANES") = kLanes;
  m.attr("HAS_BF16") = kHasBf16;
  m.attr("COMPRESSES_BF16") = kCompresses;
#if COMPRESSES_BF16
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  m.def(
      "compressed_panel_bytes",
      [](const Bytes& plain) { return compressed_panel_bytes(bf16_panels(plain)); }, unlocked);
  m.def("compress", compress_into, "plain"_a, "out"_a.noconvert(), unlocked);
#endif
  m.def("mixed_instruction", mixed_instruction);
  m.def("count_jobs", count_jobs);
  m.def("instruction_sets", instruction_sets);
  m.def("set_threads", set_threads);
  m.def("sample_rows", sample_rows);
  nb::class_<Recording>(m, "Recording");
  nb::class_<Rows>(m, "Rows").def_static("copy_of", copy_of);
  nb::class_<Stream>(m, "Stream")
      .def(nb::init<>())
      .def("discard", [](Stream& stream) { stream = {}; })
      .def("take",
           [](Stream& stream) {
             return Recording{std::make_shared<Stream>(std::exchange(stream, {}))};
           })
      .def("replay",
           [](Stream& stream, const Recording& recording) { stream.replay(recording.stream); })
      .def("select", ::rollserve::select)
      .def("zeros", zeros)
      .def("multiply", multiply_rows, "x"_a, "factors"_a, "residual"_a.none())
      .def("columns", columns)
      .def("concatenate", concatenate)
      .def("scatter", scatter)
      .def("result", result);
  nb::class_<Batch>(m, "Batch")
      .def(nb::init<Indices, Indices, Indices, Indices, Array<int32_t, 2>>());
  nb::class_<Linear>(m, "Linear")
      .def(nb::init<Bytes, int, int64_t, int64_t, int64_t, MaybeFloats<2>, int, bool>(), "weight"_a,
           "format"_a, "width"_a, "depth"_a, "group"_a, "bias"_a.none(), "activation"_a, "gated"_a)
      .def("call", &Linear::call, "stream"_a, "x"_a, "residual"_a.none(), "lora_delta"_a.none(),
           "mixed_precision"_a)
      .def("lookup", &Linear::lookup);
  nb::class_<BlockDiagonal>(m, "BlockDiagonal")
      .def(nb::init<const std::vector<Linear>&>())
      .def("call", &BlockDiagonal::call);
  nb::class_<RecurrentOp>(m, "Recurrent")
      .def(nb::init<bool, int64_t, int64_t, int64_t, int64_t, Floats<2>, Floats<1>, Floats<1>,
                    Floats<1>, Floats<1>, Floats<1>, float>(),
           "is_delta"_a, "key_heads"_a, "key_dim"_a, "heads"_a, "head_dim"_a, "conv_weight"_a,
           "conv_bias"_a, "decay_rates"_a, "step_bias"_a, "skip"_a, "norm_weight"_a, "eps"_a)
      .def("slot_size", [](const RecurrentOp& op) { return op.layer().slot_size(); })
      .def("call", &RecurrentOp::call, "stream"_a, "x"_a, "spans"_a.noconvert(),
           "slots"_a.noconvert());
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<const Experts::Layers&, int64_t, bool, bool, bool, float, int64_t, int64_t,
                    MaybeFloats<1>, MaybeFloats<1>>(),
           "layers"_a, "top_k"_a, "is_sigmoid"_a, "renormalise"_a, "weighs_inputs"_a, "scale"_a,
           "groups"_a, "top_groups"_a, "bias"_a.none(), "scales"_a.none())
      .def("call", &Experts::call, "stream"_a, "x"_a, "logits"_a, "residual"_a.none(),
           "mixed_precision"_a);
  nb::class_<Norm>(m, "Norm")
      .def(nb::init<Floats<1>, MaybeFloats<1>, float, bool>(), "weight"_a, "bias"_a.none(), "eps"_a,
           "centre"_a)
      .def("call", &Norm::call, "stream"_a, "x"_a, "residual"_a.none());
  nb::class_<Attention>(m, "Attention")
      .def(
          nb::init<Array<uint32_t, 3>, bool, int64_t, int64_t, float, optional<Norm>,
                   optional<Norm>, MaybeFloats<3>, bool, MaybeFloats<1>, bool, float, float,
                   int32_t, MaybeFloats<1>, bool, std::tuple<float, int32_t, int32_t>,
                   optional<Norm>, bool>(),
          // Without noconvert, nanobind would copy a strided array, and we would write to the copy.
          "pages"_a.noconvert(), "is_bf16"_a, "heads"_a, "head_dim"_a, "clip"_a,
          "query_norm"_a.none(), "key_norm"_a.none(), "cos_sin"_a.none(), "interleaved"_a,
          "alibi_slopes"_a.none(), "alibi_in_bf16"_a, "scale"_a, "softcap"_a, "window"_a,
          "sinks"_a.none(), "is_chunked"_a, "temperature"_a, "value_norm"_a.none(),
          "only_queries"_a)
      .def("call", &Attention::call);
}
