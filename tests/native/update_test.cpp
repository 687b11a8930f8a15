// Stochastic rounding, moments in 8 bits, the sums of gradients and fingerprints.
#include <cmath>
#include <cstring>
#include <set>

#include "model.h"

namespace test {
namespace {

constexpr size_t kBlock = DW_BLOCK_VALUES;
constexpr std::array<size_t, 7> kSizes{1, 63, 255, 256, 257, 1031, 4608};
constexpr dw_executor kHost{.threads = 1, .gpu = DW_CPU};

dw_options with_flag(int64_t flag, int64_t seed = 7) {
  dw_options options = kOptions;
  options.flags |= flag;
  options.seed = seed;
  return options;
}

// Returns the same values in float32, whose step the other tests have checked.
Parameter widened(const Parameter& narrow) {
  Parameter wide(narrow.param.size(), Types{});
  for (size_t i = 0; i < narrow.param.size(); ++i) {
    wide.param.set(i, narrow.param.at(i));
    wide.grad.set(i, narrow.grad.at(i));
    wide.mean.set(i, narrow.mean.at(i));
    wide.square.set(i, narrow.square.at(i));
  }
  return wide;
}

// Expects each value to be a neighbour of the exact one, and the errors to cancel.
void expect_unbiased(const Array& found, const Array& exact) {
  double bias = 0;
  size_t far = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    const double gap = spacing(exact.at(i), found.type());
    const double error = (std::abs(found.at(i)) - std::abs(exact.at(i))) / gap;
    expect(std::abs(error) < 1.001, "one of the two neighbours");
    bias += error;
    far += std::abs(error) > 0.5 ? 1U : 0U;
  }
  if (found.type() != DW_BFLOAT16) return;
  expect(std::abs(bias) < 2 * std::sqrt(static_cast<double>(found.size())), "no bias");
  expect(far > found.size() / 6 && far < found.size() / 3, "the far neighbour one time in four");
}

const Case kUnbiased("stochastic rounding is unbiased", [](const auto& executor) {
  auto random = seeded(1);
  for (const int64_t rule : {DW_ADAM, DW_LION, DW_ADAGRAD}) {
    if (!runs_on(executor, rule)) continue;
    for (const uint8_t state : {uint8_t{DW_FLOAT32}, uint8_t{DW_BFLOAT16}}) {
      Model model{Parameter(4104, {.param = DW_BFLOAT16, .grad = DW_BFLOAT16, .state = state})};
      model[0].randomize(random);
      Model exact{widened(model[0])};
      Call(rule, exact).run(executor);
      Call(rule, model, {with_flag(DW_STOCHASTIC)}).run(executor);
      expect_unbiased(model[0].param, exact[0].param);
      if (rule != DW_ADAGRAD) expect_unbiased(model[0].mean, exact[0].mean);
      if (rule != DW_LION) expect_unbiased(model[0].square, exact[0].square);
    }
  }
});

const Case kPositions("random bits follow the seed and the position", [](const auto& executor) {
  auto random = seeded(2);
  const Types types{.param = DW_BFLOAT16, .grad = DW_BFLOAT16, .state = DW_BFLOAT16};
  Model whole{Parameter(1000, types).randomize(random)};
  Model split = whole;
  Model other = whole;
  Call(DW_ADAM, whole, {with_flag(DW_STOCHASTIC)}).run(executor);
  Call(DW_ADAM, other, {with_flag(DW_STOCHASTIC, 8)}).run(executor);
  expect(whole != other, "another result from another seed");
  for (const auto& [start, size] : {std::pair{0, 333}, std::pair{333, 667}}) {
    Call call(DW_ADAM, split, {with_flag(DW_STOCHASTIC)});
    const auto from = [offset = 2 * start](Array& array) {
      return static_cast<char*>(array.data()) + offset;
    };
    dw_parameter& row = call.rows[0];
    row.param = from(split[0].param);
    row.grad = from(split[0].grad);
    row.mean = from(split[0].mean);
    row.square = from(split[0].square);
    row.size = size;
    call.groups[0].position = start;
    call.run(executor);
  }
  expect(whole == split, "the same result in pieces");
});

const Case kCopyOnly("a step can write only its copy", Where::kCpu, [](const auto& executor) {
  auto random = seeded(3);
  Model model{Parameter(1031, {.grad = DW_BFLOAT16}).randomize(random)};
  model[0].copy.emplace(DW_BFLOAT16, 1031);
  Model full = model;
  Parameter expected = model[0];
  Call(DW_ADAM, full).run(executor);
  Call(DW_ADAM, model, {with_flag(DW_COPY_ONLY)}).run(executor);
  expected.copy = full[0].copy;
  expect(model[0] == expected, "the copy of a full step, and no other change");
});

// Blocks of moments, read as docs/optimizers.md describes them.
class Blocks {
 public:
  explicit Blocks(size_t size) : words_((size + kBlock - 1) / kBlock * DW_BLOCK_BYTES / 4) {}

  void* data() { return words_.data(); }
  [[nodiscard]] double mean(size_t i) const {
    const unsigned code = byte(i, i % kBlock);
    return (code < 128 ? 1 : -1) * magnitude(code % 128) * scale(i, 0);
  }
  [[nodiscard]] double square(size_t i) const {
    return magnitude(byte(i, kBlock + (i % kBlock))) * scale(i, 1);
  }
  [[nodiscard]] double scale(size_t i, size_t which) const {
    return words_[(i / kBlock * DW_BLOCK_BYTES / 4) + (kBlock / 2) + which];
  }

 private:
  static double magnitude(unsigned code) {
    return std::ldexp(1 + (code % 8 / 8.0), static_cast<int>(code / 8)) - 1;
  }
  [[nodiscard]] unsigned byte(size_t i, size_t offset) const {
    return reinterpret_cast<const uint8_t*>(words_.data())[(i / kBlock * DW_BLOCK_BYTES) + offset];
  }

  std::vector<float> words_;
};

dw_moments moments_of(Blocks& blocks, Parameter& floats) {
  return {.blocks = blocks.data(),
          .mean = static_cast<float*>(floats.mean.data()),
          .square = static_cast<float*>(floats.square.data()),
          .size = static_cast<int64_t>(floats.mean.size()),
          .seed = -1};
}

// Expects the blocks to hold these moments to within `steps` steps of a code.
void expect_moments(const Blocks& blocks, const Parameter& exact, double steps) {
  for (size_t i = 0; i < exact.mean.size(); ++i) {
    const auto is_near = [&](double found, double wanted, size_t which) {
      return std::abs(found - wanted) <= steps * (std::abs(wanted) + blocks.scale(i, which)) / 7.99;
    };
    expect(is_near(blocks.mean(i), exact.mean.at(i), 0), "the first moment");
    expect(is_near(blocks.square(i), exact.square.at(i), 1), "the second moment");
  }
}

const Case kPacking("moments convert to blocks and back", Where::kCpu, [](const auto& executor) {
  auto random = seeded(4);
  for (const size_t size : kSizes) {
    Parameter given = Parameter(size, Types{}).randomize(random);
    for (size_t i = 0; i < size; ++i) {
      const auto octaves = static_cast<int>(i % 20);
      given.mean.set(i, i % 7 == 6 ? 0 : std::ldexp(given.mean.at(i), -octaves));
      given.square.set(i, i % 7 == 6 ? 0 : std::ldexp(given.square.at(i), -octaves));
    }
    Blocks blocks(size);
    Parameter back(size, Types{});
    const dw_moments in = moments_of(blocks, given);
    const dw_moments out = moments_of(blocks, back);
    expect(dw_pack_moments(&in, &executor) == DW_OK, "packing");
    expect(dw_unpack_moments(&out, &executor) == DW_OK, "unpacking");
    expect_moments(blocks, given, 0.5);
    expect_moments(blocks, back, 1e-5);
    for (size_t i = 0; i < size; ++i) {
      expect((back.square.at(i) == 0) == (i % 7 == 6), "zero for zero, and for nothing else");
    }
  }
});

void check_step_in_blocks(size_t size, Types types, size_t shift, const dw_executor& executor) {
  auto random = seeded(static_cast<unsigned>(size));
  Model model{Parameter(size, types, shift).randomize(random)};
  model[0].copy.emplace(DW_BFLOAT16, size, shift);
  Blocks blocks(size);
  const dw_moments moments = moments_of(blocks, model[0]);
  dw_pack_moments(&moments, &kHost);
  dw_unpack_moments(&moments, &kHost);
  Model exact{widened(model[0])};
  Call(DW_ADAM, exact).run(executor);

  Call call(DW_ADAM, model, {with_flag(DW_STOCHASTIC)});
  call.rows[0].mean = blocks.data();
  call.rows[0].square = nullptr;
  call.rows[0].state_type = DW_INT8;
  call.run(executor);
  expect_moments(blocks, exact[0], 1);
  const Parameter& found = model[0];
  for (size_t i = 0; i < size; ++i) {
    const double wanted = exact[0].param.at(i);
    expect(std::abs(found.param.at(i) - wanted) <= spacing(wanted, types.param) + 1e-6, "a step");
    expect(found.copy && found.copy->at(i) == rounded(found.param.at(i), DW_BFLOAT16), "a copy");
  }
  expect(found.param.neighbours_untouched(), "no write outside");
}

const Case kBlockStep("Adam steps from moments in blocks", [](const auto& executor) {
  for (const size_t size : kSizes) {
    for (const uint8_t type : kTypes) {
      check_step_in_blocks(size, {.param = type, .grad = DW_BFLOAT16}, size % 2, executor);
    }
  }
});

void check_sum(uint8_t sum_type, uint8_t grad_type, size_t size, const dw_executor& executor) {
  auto random = seeded(static_cast<unsigned>(size));
  Parameter arrays = Parameter(size, {.param = sum_type, .grad = grad_type}, 1).randomize(random);
  for (const int64_t adds : {1, 0}) {
    const Array before = arrays.param;
    const dw_gradient_sum job{.sum = {.data = arrays.param.data(), .type = sum_type},
                              .grad = {.data = arrays.grad.data(), .type = grad_type},
                              .size = static_cast<int64_t>(size),
                              .adds = adds};
    double found = 0;
    expect(dw_add_gradient(&job, &executor, &found) == DW_OK, "a sum");
    double squares = 0;
    for (size_t i = 0; i < size; ++i) {
      const double exact = arrays.grad.at(i) + (adds != 0 ? before.at(i) : 0);
      const double wanted = rounded(rounded(exact, DW_FLOAT32), sum_type);
      expect(arrays.param.at(i) == wanted, "the rounded sum");
      squares += wanted * wanted;
    }
    expect(std::abs(found - squares) <= 1e-5 * squares, "its sum of squares");
    expect(arrays.param.neighbours_untouched(), "no write outside");
  }
}

const Case kSums("a gradient goes into its sum", Where::kCpu, [](const auto& executor) {
  for (const uint8_t sum_type : kTypes) {
    for (const uint8_t grad_type : kTypes) {
      for (const size_t size : {1U, 65U, 1031U}) check_sum(sum_type, grad_type, size, executor);
    }
  }
  check_sum(DW_BFLOAT16, DW_BFLOAT16, 70001, executor);
});

const Case kFingerprint("a fingerprint shows any one change", Where::kCpu,
                        [](const auto& executor) {
                          std::vector<uint8_t> bytes(601);
                          std::set<int64_t> hashes;
                          for (size_t i = 0; i <= bytes.size(); ++i) {
                            int64_t hash = 0;
                            expect(dw_fingerprint(bytes.data(), std::ssize(bytes), &executor,
                                                  &hash) == DW_OK,
                                   "a hash");
                            expect(hashes.insert(hash).second, "a new hash");
                            if (i < bytes.size()) bytes[i] = 0x80;
                          }
                        });

}  // namespace
}  // namespace test
