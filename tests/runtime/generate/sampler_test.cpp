#include "runtime/generate/sampler.h"

#include <doctest/doctest.h>

#include <cmath>
#include <vector>

#include "kernels/random.h"

namespace floe {

TEST_CASE("the greedy token is the first of the likeliest, and a real one whatever the logits") {
  CHECK(sample_token(std::vector{NAN, -3.F, 2.F, -INFINITY, 2.F}, {}, 0) == 2);
  CHECK(sample_token(std::vector{-INFINITY, -INFINITY}, {}, 0) == 0);
  CHECK(sample_token(std::vector{NAN, NAN}, {}, 0) == 0);
}

TEST_CASE("the sampler draws by probability, after temperature, top-k and top-p in that order") {
  Sampling options{.temperature = 1};
  std::vector<double> expected{0.1, 0.4, 0, 0.2, 0.3};
  std::vector<float> logits(expected.size());
  for (size_t token = 0; token < logits.size(); ++token) logits[token] = 5 + std::log(expected[token]);
  SUBCASE("as they are") {}
  SUBCASE("greedy") {
    options.temperature = 0;
    expected = {0, 1, 0, 0, 0};
  }
  SUBCASE("cooled") {
    options.temperature = 0.5;
    expected = {1. / 30, 16. / 30, 0, 4. / 30, 9. / 30};
  }
  SUBCASE("top-k") {
    options.top_k = 2;
    expected = {0, 4. / 7, 0, 0, 3. / 7};
  }
  SUBCASE("top-p keeps the token that crosses it") {
    options.top_p = 0.75;
    expected = {0, 4. / 9, 0, 2. / 9, 3. / 9};
  }
  SUBCASE("top-p is a share of what top-k left") {
    options.top_k = 2;
    options.top_p = 0.5;
    expected = {0, 1, 0, 0, 0};
  }
  constexpr int kDraws = 20000;
  std::vector<double> shares(logits.size());
  for (int draw = 0; draw < kDraws; ++draw) shares.at(sample_token(logits, options, subkey(0, draw))) += 1. / kDraws;
  for (size_t token = 0; token < shares.size(); ++token) {
    CHECK(std::fabs(shares[token] - expected[token]) <= (expected[token] == 0 ? 0 : 0.015));
  }
}

}  // namespace floe
