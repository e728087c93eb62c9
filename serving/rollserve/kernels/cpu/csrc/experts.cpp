// A mixture of experts: routing, the chosen experts' MLPs, and their weighted sum.
//
// The rows are sorted by expert, so each expert's weights are read once for all that chose it. A
// row's results are added in the order of its own choices, so batch mates change nothing.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "scratch.h"
#include "simd.h"

namespace rollserve {
namespace {

constexpr int64_t kMaxRows = 1024;      // at once, as each takes top_k rows of scratch memory
constexpr int64_t kRowsPerReading = 4;  // whose arithmetic takes as long as reading the weights
constexpr int64_t kJobsPerThread = 4, kLeastJobs = 32;

struct Choice {
  int32_t expert;
  float weight;
  int64_t place;  // among the rows, once those are sorted by expert
};

// Removes the candidate with the highest score, the first if several tie, and returns it.
int32_t take_best(std::vector<int32_t>& candidates, const float* scores) {
  const auto best = std::max_element(candidates.begin(), candidates.end(),
                                     [&](int32_t a, int32_t b) { return scores[a] < scores[b]; });
  const int32_t taken = *best;
  candidates.erase(best);
  return taken;
}

// Keeps the candidates of the groups whose best two have the highest sum.
void keep_best_groups(const Routing& routing, const float* scores,
                      std::vector<int32_t>& candidates) {
  const int64_t size = candidates.size() / routing.groups;
  std::vector<float> sums(routing.groups);
  std::vector<int32_t> members, rejected(routing.groups);
  for (int64_t group = 0; group < routing.groups; ++group) {
    members.assign(candidates.begin() + group * size, candidates.begin() + (group + 1) * size);
    for (int i = 0; i < 2; ++i) sums[group] += scores[take_best(members, scores)];
  }
  std::iota(rejected.begin(), rejected.end(), 0);
  for (int64_t i = 0; i < routing.top_groups; ++i) take_best(rejected, sums.data());
  for (auto group = rejected.rbegin(); group != rejected.rend(); ++group) {
    candidates.erase(candidates.begin() + *group * size, candidates.begin() + (*group + 1) * size);
  }
}

// Chooses one row's experts, and weighs them.
void route(const Routing& routing, const float* logits, int64_t count, Choice* choices) {
  thread_local std::vector<float> weights, scores;
  thread_local std::vector<int32_t> candidates;
  weights.resize(count);
  scores.resize(count);
  candidates.resize(count);
  const float top = *std::max_element(logits, logits + count);
  for (int32_t e = 0; e < count; ++e) {
    weights[e] = routing.is_sigmoid ? 1 / (1 + std::exp(-logits[e])) : std::exp(logits[e] - top);
    scores[e] = routing.is_sigmoid ? weights[e] : logits[e];
    if (routing.bias) scores[e] += routing.bias[e];
    candidates[e] = e;
  }
  if (routing.top_groups < routing.groups) keep_best_groups(routing, scores.data(), candidates);
  float total = 1e-20f;
  for (int64_t k = 0; k < routing.top_k; ++k) {
    const int32_t expert = take_best(candidates, scores.data());
    choices[k] = {expert, weights[expert], 0};
    total += weights[expert];
  }
  if (!routing.renormalise) {
    total = routing.is_sigmoid ? 1 : std::accumulate(weights.begin(), weights.end(), 0.f);
  }
  for (int64_t k = 0; k < routing.top_k; ++k) {
    choices[k].weight *= routing.scale / total;
    if (routing.scales) choices[k].weight *= routing.scales[choices[k].expert];
  }
}

// The rows' choices, sorted by expert.
struct Sorted {
  std::vector<int64_t> starts;     // [experts + 1]: each one's first place
  std::vector<int64_t> choice_at;  // each place

  Sorted(std::vector<Choice>& choices, int64_t experts)
      : starts(experts + 1), choice_at(choices.size()) {
    for (const Choice& choice : choices) ++starts[choice.expert + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int64_t> next = starts;
    for (size_t i = 0; i < choices.size(); ++i) {
      choices[i].place = next[choices[i].expert]++;
      choice_at[choices[i].place] = i;
    }
  }

  int64_t size(int64_t expert) const { return starts[expert + 1] - starts[expert]; }
};

// A piece of one expert's outputs, for all its rows.
struct Job {
  int64_t expert, piece, pieces;
};

// Cuts the experts that have much of the work into pieces, so that every thread has a few jobs.
std::vector<Job> make_jobs(const Sorted& sorted, int64_t experts, int64_t panels) {
  const auto cost = [&](int64_t e) {
    return sorted.size(e) ? std::max(sorted.size(e), kRowsPerReading) : 0;
  };
  int64_t total = 0;
  for (int64_t e = 0; e < experts; ++e) total += cost(e);
  std::vector<Job> jobs;
  for (int64_t e = 0; e < experts; ++e) {
    const int64_t wanted =
        ceil_div(cost(e) * std::max(kJobsPerThread * num_threads(), kLeastJobs), total);
    const int64_t pieces = std::min(wanted, panels);
    for (int64_t piece = 0; piece < pieces; ++piece) jobs.push_back({e, piece, pieces});
  }
  return jobs;
}

// Runs one of the two layers of every chosen expert, into `out` by place. `inputs` is given an
// expert's first place and its number of rows, and returns them.
template <class Inputs>
void run_layer(const ExpertsArgs& a, const Sorted& sorted, LinearArgs Expert::* layer,
               Inputs inputs, float* out) {
  const std::vector<Job> jobs = make_jobs(sorted, a.count, (a.experts->*layer).weight.count);
  parallel_for(jobs.size(), [&](int64_t j) {
    const auto [expert, piece, pieces] = jobs[j];
    LinearArgs args = a.experts[expert].*layer;
    args.rows = sorted.size(expert);
    args.x = inputs(sorted.starts[expert], args.rows);
    args.out = out + sorted.starts[expert] * args.width;
    args.mixed_precision = a.mixed_precision;
    args.piece = piece;
    args.pieces = pieces;
    linear(args);
  });
}

void run_rows(const ExpertsArgs& a, int64_t first, int64_t rows) {
  const int64_t top_k = a.routing.top_k;
  const int64_t width = a.experts->down.width, inner = a.experts->up.width;
  std::vector<Choice> choices(rows * top_k);
  parallel_rows(rows, 16 * a.count, [&](int64_t row) {
    route(a.routing, a.logits + (first + row) * a.count, a.count, &choices[row * top_k]);
  });
  const Sorted sorted(choices, a.count);

  thread_local Scratch scratch;
  float* hidden = scratch.reserve<float>(choices.size() * (inner + width));
  float* results = hidden + choices.size() * inner;
  const auto gather = [&](int64_t place, int64_t count) {
    thread_local Scratch gathered;
    float* x = gathered.reserve<float>(count * width);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t choice = sorted.choice_at[place + i];
      const float* row = a.x + (first + choice / top_k) * width;
      const float weight = a.routing.weighs_inputs ? choices[choice].weight : 1;
      for (int64_t d = 0; d < width; ++d) x[i * width + d] = row[d] * weight;
    }
    return x;
  };
  const auto in_place = [&](int64_t place, int64_t) { return hidden + place * inner; };
  run_layer(a, sorted, &Expert::up, gather, hidden);
  run_layer(a, sorted, &Expert::down, in_place, results);

  parallel_rows(rows, top_k * width / 2, [&](int64_t row) {
    const Choice* own = &choices[row * top_k];
    for (int64_t d = 0; d < width; d += kLanes) {
      const int64_t at = (first + row) * width + d, left = width - d;
      Vec sum{};
      for (int64_t k = 0; k < top_k; ++k) {
        const Vec weight = splat(a.routing.weighs_inputs ? 1 : own[k].weight);
        sum = fma(load_first(results + own[k].place * width + d, left), weight, sum);
      }
      store_first(a.out + at, a.residual ? sum + load_first(a.residual + at, left) : sum, left);
    }
  });
}

}  // namespace

void mixture_of_experts(const ExpertsArgs& a) {
  const Split runs(a.rows, kMaxRows);
  for (int64_t run = 0; run < runs.count; ++run) run_rows(a, runs.start(run), runs.size(run));
}

}  // namespace rollserve
