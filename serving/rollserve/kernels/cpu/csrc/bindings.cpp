// The kernels' Python module. The ops in bind_*.h check every size and index before a kernel is
// queued, so that a caller's mistake is a ValueError and never a stray write. Arrays of indices are
// not copied, and must stay as they are until the stream has run. A replay checks them again.
//
// An op is a few numbers and counted references to arrays. A queued kernel keeps a copy of its op.
#include "bind_cached.h"
#include "bind_linear.h"
#include "bind_rows.h"
#include "instruction_sets.h"
#include "pool.h"

namespace rollserve {
namespace {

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
  m.attr("SIGNED_LEVELS") = kSignedLevels;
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
  m.def(
      "scale_logits",
      [](const Floats<2>& x, float scale, float softcap) {
        scale_logits(x.data(), x.size(), scale, softcap);
      },
      "logits"_a.noconvert(), "scale"_a, "softcap"_a, nb::call_guard<nb::gil_scoped_release>());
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
  using Factors = const QuantizedLayout::Factors&;
  nb::class_<QuantizedLayout>(m, "QuantizedLayout")
      .def(nb::init<int, int, int, int64_t, int64_t, int64_t, Factors, Factors, bool,
                    std::vector<int32_t>, const std::vector<float>&>(),
           "codes"_a, "bits"_a, "zero"_a, "depth"_a, "group"_a, "groups"_a, "scales"_a, "offsets"_a,
           "is_rotated"_a, "inputs"_a, "table"_a)
      .def_prop_ro("header_bytes", &QuantizedLayout::header_bytes)
      .def_prop_ro("panel_bytes", &QuantizedLayout::panel_bytes);
  nb::class_<Linear>(m, "Linear")
      .def(nb::init<Bytes, int, int64_t, int64_t, optional<QuantizedLayout>, MaybeFloats<2>, int,
                    bool>(),
           "weight"_a, "format"_a, "width"_a, "depth"_a, "layout"_a.none(), "bias"_a.none(),
           "activation"_a, "gated"_a)
      .def("call", &Linear::call, "stream"_a, "x"_a, "residual"_a.none(), "lora_delta"_a.none(),
           "mixed_precision"_a)
      .def("call_mlp", &Linear::call_mlp, "stream"_a, "down"_a, "x"_a, "residual"_a.none(),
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
