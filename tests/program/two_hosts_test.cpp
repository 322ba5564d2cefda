#include <cstdlib>

#include "tests/program/small_training.h"

namespace floe::test {
namespace {

bool can_make_hosts() { return std::system("unshare --net --uts --mount ip link add type veth 2>/dev/null") == 0; }

}  // namespace

TEST_CASE_FIXTURE(SmallTraining, "two hosts, as network namespaces, give one host's run (needs root and iproute2)" *
                                     doctest::skip(!can_make_hosts())) {
  use_llama(19);
  common = "--batch-size 8 --max-steps 4 --lora-dropout 0.2";
  const auto alone = train();
  for (const char* layout :
       {"--pp 2", "--pp 4"}) {  // first the replicas' sums cross the wire, then the stages' tensors
    const Outcome outcome = Process(Arguments{"tests/program/two_hosts.sh"} + floe_command(training(layout))).wait();
    REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
    CHECK(std::stoll(outcome.out) > 80'000);
    check_same_run(alone);
  }
}

}  // namespace floe::test
