#include "backend/latent_runner.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/codes.h"
#include "backend/rig.h"

namespace warploom {
namespace {

constexpr float kEpsilon = 0.25F;  // Large enough to show.
constexpr float kRotaryScale = 1.125F;

int pages_of(const LatentSequence& sequence) { return ceil_div(sequence.length, kPageTokens); }

uint64_t seed_of(int text, int position, int part) {
  return (uint64_t{1} * (text + 1) << 40) + (uint64_t{1} * position << 16) + part;
}

// As tight as they may be, so that a kernel that overruns a buffer meets its end.
StepLimits limits_for(const LatentSequences& sequences) {
  int rows = 0;
  int longest = 0;
  int with_prompts = 0;  // All may be in one step: see Backend::prompt_context_tokens.
  for (const LatentSequence& sequence : sequences) {
    rows += sequence.length - sequence.first;
    longest = std::max(longest, pages_of(sequence));
    if (sequence.prompt > sequence.first) with_prompts += pages_of(sequence);
  }
  const auto slots = static_cast<int>(sequences.size());
  return {slots, std::max(rows, kPageTokens), slots, std::max(longest, with_prompts) * kPageTokens};
}

}  // namespace

LatentRunner::LatentRunner(const LatentSetup& setup, const LatentSequences& sequences)
    : setup_(setup),
      // Scores then have a deviation near 1.5, so a few keys stand out even among thousands.
      scale_(1.5F / std::sqrt(static_cast<float>(setup.shape.plain + setup.shape.rotary))),
      norm_(BackendTest::noise(setup.shape.rank, 1, 0.25F)),
      backend_(BackendTest::make_backend({.limits = limits_for(sequences),
                                          .cache = {2, 1, setup.latent_cols(), setup.shape},
                                          .query_heads = setup.heads,
                                          .vocabulary = 64})) {
  const LatentShape& shape = setup.shape;
  for (float& weight : norm_) weight += 1;
  for (int i = 0; i < shape.rotary; i += 2) {
    frequencies_.push_back(static_cast<float>(std::pow(1e4, -1.0 * i / shape.rotary)));
  }
  if (setup.climbs) frequencies_.back() = 0;  // The pair that climbs then stays exact in 16 bits.
  const int expanded = setup.heads * (shape.plain + shape.value);
  expansion_ = BackendTest::noise(static_cast<size_t>(expanded) * shape.rank, 2,
                                  1 / std::sqrt(static_cast<float>(shape.rank)));

  const auto allocate = [&](int cols, Role role) {
    return backend_->allocate(Rows::kTokens, cols, role);
  };
  if (setup.stacked) {
    const Matrix both = allocate(setup.latent_cols() + setup.query_cols(), Role::kHidden);
    latents_ = both.columns(0, setup.latent_cols());
    queries_ = both.columns(setup.latent_cols(), setup.query_cols());
  } else {
    latents_ = allocate(setup.latent_cols(), Role::kHidden);
    queries_ = allocate(setup.query_cols(), Role::kHidden);
  }
  out_ = backend_->input_for(pack_reader(*backend_, setup.out_cols(), setup.reader),
                             allocate(setup.out_cols(), Role::kLinearInput), Writer::kAttention);
  const Matrix angles = allocate(shape.rotary, Role::kFloat32);
  const Rotary rotary{backend_->pack_floats(frequencies_), kRotaryScale};
  const LatentAttention layer{
      .layer = 1,
      .scale = scale_,
      .latent_norm = {Norm::Kind::kRms, kEpsilon, backend_->pack_floats(norm_)},
      .expansion = &backend_->pack_expansion(source_of(expansion_, expanded, shape.rank))};

  for (const LatentSequence& sequence : sequences) {
    pages_ += pages_of(sequence) - sequence.shared_pages;
  }
  backend_->start(pages_, [this, rotary, layer, angles] {
    backend_->rotary_angles(rotary, angles);
    backend_->latent_attention(layer, queries_, latents_, angles, out_);
  });
}

std::vector<float> LatentRunner::latent_of(int text, int position) const {
  std::vector<float> latent = BackendTest::noise(setup_.latent_cols(), seed_of(text, position, 0));
  for (int i = 0; i < setup_.shape.rank; ++i) latent[i] *= static_cast<float>(1 << position % 3);
  const int height = position / 40 * 4 % 48 - 24;
  if (setup_.climbs) latent.back() = static_cast<float>(height);
  return latent;
}

std::vector<float> LatentRunner::query_of(int text, int position, int head) const {
  constexpr std::array kSlopes{8.0F, -8.0F, 1.0F, 0.0F};
  std::vector<float> query = BackendTest::noise(setup_.shape.plain + setup_.shape.rotary,
                                                seed_of(text, position, 1 + head));
  if (setup_.climbs) query.back() = kSlopes[head % kSlopes.size()];
  return query;
}

void LatentRunner::rotate(double* values, int position) const {
  for (const float frequency : frequencies_) {
    const double angle = static_cast<float>(position) * frequency;
    const double even = values[0];
    values[0] = kRotaryScale * (even * std::cos(angle) - values[1] * std::sin(angle));
    values[1] = kRotaryScale * (values[1] * std::cos(angle) + even * std::sin(angle));
    values += 2;
  }
}

std::vector<double> LatentRunner::cached(int text, int length) const {
  const int rank = setup_.shape.rank;
  std::vector<double> cache;
  for (int position = 0; position < length; ++position) {
    const std::vector<float> raw = latent_of(text, position);
    std::vector<double> latent(raw.begin(), raw.end());
    const auto normed = std::span<const double>(latent).first(rank);
    const double size = std::sqrt(dot(normed, normed) / rank + kEpsilon);
    for (int i = 0; i < rank; ++i) latent[i] *= norm_[i] / size;
    rotate(&latent[rank], position);
    cache.insert(cache.end(), latent.begin(), latent.end());
  }
  return cache;
}

// q . (K c) = (K^T q) . c and sum of w (V c) = V (sum of w c), so no token is expanded.
std::vector<double> LatentRunner::reference(const std::vector<double>& cache, int text,
                                            int position, int head) const {
  const auto [rank, rotary, plain, value] = setup_.shape;
  const int first_row = head * (plain + value);
  const std::vector<float> raw = query_of(text, position, head);
  std::vector<double> query(rank + rotary);
  for (int j = 0; j < plain; ++j) {
    const auto key_row = rows_of(expansion_, rank, first_row + j);
    for (int i = 0; i < rank; ++i) query[i] += double{raw[j]} * key_row[i];
  }
  std::copy_n(&raw[plain], rotary, &query[rank]);
  rotate(&query[rank], position);

  std::vector<double> mixed(rank);
  double total = 0;
  for (int key = 0; key <= position; ++key) {
    const auto latent = std::span(cache).subspan(key * query.size(), query.size());
    const double weight = std::exp(scale_ * dot(latent, query));
    for (int i = 0; i < rank; ++i) mixed[i] += weight * latent[i];
    total += weight;
  }
  std::vector<double> out(value);
  for (int j = 0; j < value; ++j) {
    out[j] = dot(rows_of(expansion_, rank, first_row + plain + j), mixed) / total;
  }
  return out;
}

void LatentRunner::append(Step& step, const LatentSequence& sequence, int slot, int first,
                          int rows) const {
  step.sequences.push_back({slot, static_cast<int>(step.tokens.size()), rows, first,
                            static_cast<int>(step.pages.size()),
                            std::clamp(sequence.prompt - first, 0, rows)});
  step.tokens.resize(step.tokens.size() + rows);
  const auto table = page_tables_[slot].begin();
  step.pages.insert(step.pages.end(), table, table + ceil_div(first + rows, kPageTokens));
}

void LatentRunner::run(const Step& step) {
  backend_->submit(step);
  backend_->wait();
}

// The queries stay NaN until the first row with results, and so spoil every scratch buffer too.
void LatentRunner::poison_cache(bool as_prompt) {
  poison(*backend_, queries_);
  const std::vector latents(size_t{kPageTokens} * latents_.cols, std::nanf(""));
  Step step = plain_step(kPageTokens);
  step.sequences[0].prompt_rows = as_prompt ? kPageTokens : 0;
  for (step.pages[0] = 0; step.pages[0] < pages_; ++step.pages[0]) {
    backend_->write(latents_, latents);
    run(step);
  }
}

// The sequences' pages interleave and run backwards.
void LatentRunner::assign_pages(const LatentSequences& sequences) {
  page_tables_.assign(sequences.size(), {});
  const int most = pages_of(std::ranges::max(sequences, {}, pages_of));
  PageId next = pages_;
  for (int page = 0; page < most; ++page) {
    for (size_t i = 0; i < sequences.size(); ++i) {
      if (page >= pages_of(sequences[i])) continue;
      page_tables_[i].push_back(page < sequences[i].shared_pages ? page_tables_[0][page] : --next);
    }
  }
}

void LatentRunner::store_context(const LatentSequence& sequence, int slot) {
  for (int first = sequence.shared_pages * kPageTokens; first < sequence.first;) {
    const int rows = std::min(latents_.rows, sequence.first - first);
    Step step;
    append(step, sequence, slot, first, rows);
    std::vector<float> latents;
    for (const int end = first + rows; first < end; ++first) {
      std::ranges::copy(latent_of(sequence.text, first), std::back_inserter(latents));
    }
    backend_->write(latents_, latents);
    run(step);
  }
}

std::vector<std::vector<float>> LatentRunner::attend(const LatentSequences& sequences) {
  // So that a case of one form gives the other no work.
  poison_cache(sequences.front().prompt > 0);
  assign_pages(sequences);
  const auto slots = static_cast<int>(sequences.size());
  for (int slot = 0; slot < slots; ++slot) store_context(sequences[slot], slot);

  std::vector<std::vector<float>> results(slots);
  for (size_t turn = 0;; ++turn) {
    Step step;
    std::vector<float> latents;
    std::vector<float> queries;
    for (int slot = 0; slot < slots; ++slot) {
      const LatentSequence& sequence = sequences[slot];
      const int first = sequence.first + static_cast<int>(results[slot].size()) / out_.cols;
      const int rows =
          std::min(sequence.chunks[turn % sequence.chunks.size()], sequence.length - first);
      if (rows == 0) continue;
      append(step, sequence, slot, first, rows);
      for (int position = first; position < first + rows; ++position) {
        std::ranges::copy(latent_of(sequence.text, position), std::back_inserter(latents));
        for (int head = 0; head < setup_.heads; ++head) {
          std::ranges::copy(query_of(sequence.text, position, head), std::back_inserter(queries));
        }
      }
    }
    if (step.sequences.empty()) return results;
    backend_->write(latents_, latents);
    backend_->write(queries_, queries);
    backend_->write(out_, std::vector(step.tokens.size() * out_.cols, std::nanf("")));
    run(step);
    const std::vector<float> out = backend_->read(out_, static_cast<int>(step.tokens.size()));
    for (const StepSequence& sequence : step.sequences) {
      const auto part = rows_of(out, out_.cols, sequence.first_row, sequence.rows);
      results[sequence.slot].insert(results[sequence.slot].end(), part.begin(), part.end());
    }
  }
}

}  // namespace warploom
