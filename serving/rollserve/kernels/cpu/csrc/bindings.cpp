// The Python face of the kernels. Every size and index is checked here, so that a caller's mistake
// is a ValueError and never a stray write.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <optional>

#include "kernels.h"
#include "pool.h"
#include "simd.h"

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
using Bytes = Array<uint8_t, 3>;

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

bool all_below(const int32_t* indices, int64_t count, int64_t limit) {
  for (int64_t i = 0; i < count; ++i) {
    if (indices[i] < 0 || indices[i] >= limit) return false;
  }
  return true;
}

Panels as_panels(const Bytes& weight, Format format, int64_t depth) {
  const int64_t steps = dim(weight, 1), step_bytes = dim(weight, 2);
  const int64_t steps_per_group = 1 + kGroupSize / (format == Format::kInt8 ? 2 : 4);
  REQUIRE(steps == (is_integer(format) ? ceil_div(depth, kGroupSize) * steps_per_group : depth));
  REQUIRE(step_bytes == 2 * kLanes * (format == Format::kFp32 ? 4 : 2));
  return {weight.data(), format, dim(weight, 0), depth, step_bytes, steps * step_bytes};
}

Cache as_cache(const Floats<4>& keys, const Floats<4>& values) {
  REQUIRE(dim(keys, 0) == dim(values, 0) && dim(keys, 1) == dim(values, 1) && dim(keys, 1) > 0);
  REQUIRE(dim(keys, 3) == kBlockSize && dim(values, 2) == kBlockSize && dim(keys, 2) > 0);
  REQUIRE(dim(values, 3) == ceil_div(dim(keys, 2), kLanes) * kLanes);
  return {keys.data(), values.data(), dim(keys, 1), dim(keys, 2), dim(values, 3)};
}

int64_t count_query_heads(const Floats<2>& qkv, const Cache& cache) {
  const int64_t heads = dim(qkv, 1) / cache.head_dim - 2 * cache.kv_heads;
  REQUIRE(dim(qkv, 1) % cache.head_dim == 0 && heads > 0 && heads % cache.kv_heads == 0);
  return heads;
}

void py_linear(Floats<2> x, Bytes weight, int format, int64_t depth, MaybeFloats<2> bias,
               int activation, bool gated, MaybeFloats<2> residual, Floats<2> out) {
  const Panels panels = as_panels(weight, Format(format), depth);
  REQUIRE(dim(x, 0) == dim(out, 0) && dim(x, 1) == panels.depth);
  REQUIRE(ceil_div(dim(out, 1), gated ? kLanes : 2 * kLanes) == panels.count);
  REQUIRE(!bias || int64_t(bias->size()) == panels.count * 2 * kLanes);
  REQUIRE(!residual || (dim(*residual, 0) == dim(out, 0) && dim(*residual, 1) == dim(out, 1)));
  nb::gil_scoped_release unlocked;
  linear({x.data(), panels, data_or_null(bias), Activation(activation), gated,
          data_or_null(residual), out.data(), dim(out, 0), dim(out, 1)});
}

void py_embed(Indices ids, Bytes weight, int format, int64_t vocab_size, Floats<2> out) {
  const Panels panels = as_panels(weight, Format(format), dim(out, 1));
  REQUIRE(dim(out, 0) == dim(ids, 0));
  REQUIRE(vocab_size <= panels.count * 2 * kLanes);
  REQUIRE(all_below(ids.data(), ids.size(), vocab_size));
  nb::gil_scoped_release unlocked;
  embed(panels, ids.data(), ids.size(), out.data());
}

void py_norm(Floats<2> x, Floats<1> weight, MaybeFloats<1> bias, float eps, bool centre,
             Floats<2> out) {
  REQUIRE(dim(x, 0) == dim(out, 0) && dim(x, 1) == dim(out, 1) && dim(x, 1) == dim(weight, 0));
  REQUIRE(!bias || bias->size() == weight.size());
  nb::gil_scoped_release unlocked;
  norm(
      {x.data(), weight.data(), data_or_null(bias), eps, centre, out.data(), dim(x, 0), dim(x, 1)});
}

void py_rotate_and_cache(Floats<2> qkv, Floats<4> keys, Floats<4> values, Indices positions,
                         Indices slot_mapping, MaybeFloats<3> cos_sin, bool interleaved) {
  const Cache cache = as_cache(keys, values);
  const int64_t tokens = dim(qkv, 0), heads = count_query_heads(qkv, cache);
  REQUIRE(dim(positions, 0) == tokens && dim(slot_mapping, 0) == tokens);
  REQUIRE(all_below(slot_mapping.data(), tokens, dim(keys, 0) * kBlockSize));
  REQUIRE(!cos_sin || (dim(*cos_sin, 1) == 2 && 2 * dim(*cos_sin, 2) <= cache.head_dim));
  REQUIRE(!cos_sin || all_below(positions.data(), tokens, dim(*cos_sin, 0)));
  nb::gil_scoped_release unlocked;
  rotate_and_cache({qkv.data(), cache, positions.data(), slot_mapping.data(), data_or_null(cos_sin),
                    cos_sin ? dim(*cos_sin, 2) : 0, interleaved, tokens, heads});
}

void py_attention(Floats<2> qkv, Floats<4> keys, Floats<4> values, Indices positions,
                  Indices cu_seqlens_q, Array<int32_t, 2> block_tables, MaybeFloats<1> alibi_slopes,
                  bool alibi_in_bf16, float scale, float softcap, int32_t window, Floats<2> out) {
  const Cache cache = as_cache(keys, values);
  const int64_t tokens = dim(qkv, 0), heads = count_query_heads(qkv, cache);
  const int64_t sequences = dim(block_tables, 0), max_blocks = dim(block_tables, 1);
  REQUIRE(dim(out, 0) == tokens && dim(out, 1) == heads * cache.head_dim && window >= 0);
  REQUIRE(dim(positions, 0) == tokens && dim(cu_seqlens_q, 0) == sequences + 1);
  REQUIRE(all_below(positions.data(), tokens, max_blocks * kBlockSize));
  REQUIRE(all_below(cu_seqlens_q.data(), sequences + 1, tokens + 1));
  REQUIRE(all_below(block_tables.data(), block_tables.size(), dim(keys, 0)));
  REQUIRE(!alibi_slopes || dim(*alibi_slopes, 0) == heads);
  nb::gil_scoped_release unlocked;
  attention({qkv.data(), cache, positions.data(), cu_seqlens_q.data(), block_tables.data(),
             data_or_null(alibi_slopes), alibi_in_bf16, scale, softcap, window, out.data(),
             sequences, max_blocks, heads});
}

// The modules that this CPU and its operating system can run, fastest first.
nb::list instruction_sets() {
  nb::list names;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.append("avx512");
  }
  // Every CPU with these two has F16C as well.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names.append("avx2");
#endif
  names.append("baseline");
  return names;
}

}  // namespace
}  // namespace rollserve

#define EXPANDED_MODULE(name, variable) NB_MODULE(name, variable)

EXPANDED_MODULE(MODULE_NAME, m) {
  using namespace rollserve;
  // Without noconvert, nanobind would copy a strided array and the results would go to the copy.
  const auto in = nb::arg();
  const auto maybe = nb::arg().none();
  const auto out = nb::arg().noconvert();
  m.attr("LANES") = kLanes;
  m.def("instruction_sets", instruction_sets);
  m.def("set_threads", set_threads);
  m.def("linear", py_linear, in, in, in, in, maybe, in, in, maybe, out);
  m.def("embed", py_embed, in, in, in, in, out);
  m.def("norm", py_norm, in, in, maybe, in, in, out);
  m.def("rotate_and_cache", py_rotate_and_cache, out, out, out, in, in, maybe, in);
  m.def("attention", py_attention, in, in, in, in, in, in, maybe, in, in, in, in, out);
}
