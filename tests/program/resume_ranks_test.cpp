// Jobs that must end when a rank fails, and long ones that must not.

#include <sys/stat.h>

#include <csignal>
#include <fstream>

#include "kernels/gpu.h"
#include "runtime/io/file_lock.h"
#include "tests/program/resume_support.h"

namespace floe::test {
namespace {

constexpr int kRankTimeout = 4;
const Arguments kShortTimeout{"--timeout", std::to_string(kRankTimeout)};

// The first word after `key` in the process's status, or nothing once it is gone.
std::string process_status(pid_t process, const std::string& key) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  std::string word;
  while (status >> word && word != key) continue;
  return status >> word ? word : "";
}

Outcome after_signalling_rank(bool gpu, int ranks, int stages, int victim, int signal) {
  const TinyRun run(gpu);
  const int timeout = gpu ? 3 * kRankTimeout : kRankTimeout;  // a GPU's first step loads its kernels
  const Arguments flags{"--pp", std::to_string(stages), "--timeout", std::to_string(timeout)};
  Process job(with_rank_files(floe_command(run.train("out", 1'000'000, flags), ranks), run.folder));
  wait_until([&] { return run.lines_logged("out") >= 2; });
  kill(id_of_rank(run.folder, victim), signal);
  // The margin is for mpirun, which takes two seconds to kill what is left, and for a loaded machine.
  Outcome outcome = job.wait(timeout + 15);
  CHECK(outcome.status != 0);
  for (int rank = 0; rank < ranks; ++rank) {
    wait_until([&] {
      const std::string state = process_status(id_of_rank(run.folder, rank), "State:");
      return state.empty() || state == "Z";
    });
  }
  return outcome;
}

void check_stopped_rank(bool gpu, int ranks, int stages, int victim) {
  const std::string message = after_signalling_rank(gpu, ranks, stages, victim, SIGSTOP).failure();
  CHECK_CONTAINS(message, fmt::format("rank {} has been silent", victim));
  CHECK_CONTAINS(message, "waiting for rank");
  CHECK_MESSAGE(std::ranges::count(message, '\n') == 1, message);
}

}  // namespace

TEST_CASE("ranks: a killed rank ends the job") {
  CHECK_CONTAINS(after_signalling_rank(false, 2, 2, 1, SIGKILL).err, "rank 1");
}

TEST_CASE("ranks: a stopped rank ends the job, with one message that names it") {
  check_stopped_rank(false, 3, 3, 2);
  check_stopped_rank(false, 2, 1, 0);
}

TEST_CASE("ranks: a wait for a rank that is alive but stuck has a deadline") {
  const TinyRun run;
  create_directories(run.folder / "out");
  REQUIRE(mkfifo((run.folder / "out/metrics.jsonl").c_str(), 0600) == 0);  // blocks rank 0, as a dead disk would
  const Outcome outcome = run_floe(run.train("out", 4, kShortTimeout + Arguments{"--resume"}), 2);
  CHECK(outcome.status == 1);
  CHECK_CONTAINS(outcome.failure(), "rank 1 waited over 4 s for rank 0 while summing gradients");
}

TEST_CASE("ranks: tokenising for longer than the timeout on one rank is no hang") {
  const TinyRun run;
  const Arguments command = run.train("out", 2, kShortTimeout);
  const auto with_cache = [&](const char* cache, const Arguments& arguments) {
    return Arguments{"env", "XDG_CACHE_HOME=" + (run.folder / cache).string()} + floe_command(arguments);
  };
  REQUIRE(Process(with_cache("slow", run.train("warm", 1))).wait().status == 0);
  std::optional<FileLock> lock;  // on rank 1's token cache, which keeps it from its rows
  for (const auto& entry : std::filesystem::recursive_directory_iterator(run.folder / "slow")) {
    if (entry.is_regular_file()) resize_file(entry, 0);
    if (entry.path().extension() == ".lock") lock.emplace(entry.path());
  }
  REQUIRE((lock && lock->try_lock()));
  Arguments launch = floe_command({}, 2);
  launch.resize(launch.size() - 2);
  Process job(launch + Arguments{"1"} + with_cache("fast", command) + Arguments{":", "-np", "1"} +
              with_cache("slow", command));
  wait_until([&] { return exists(run.folder / "fast"); });
  std::this_thread::sleep_for(std::chrono::seconds(kRankTimeout + 1));
  CHECK(run.lines_logged("out") == 0);
  lock.reset();
  const Outcome outcome = job.wait();
  CHECK_MESSAGE(outcome.status == 0, outcome.err);
}

TEST_CASE("memory is flat over 2,000 steps, with checkpoints and evaluations") {
  const TinyRun run;
  const Arguments flags{"--batch-size", "1", "--save-steps", "100", "--eval-split", "2", "--eval-steps", "100"};
  // ASan's quarantine of freed memory would look like growth.
  const Process process(Arguments{"env", "ASAN_OPTIONS=quarantine_size_mb=0"} +
                        floe_command(run.train("out", 1'000'000, flags)));
  const auto peak_kib_at = [&](int lines) {
    while (run.lines_logged("out") < lines) {
      REQUIRE(process_status(process.id(), "State:") != "Z");
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    return std::stoi(process_status(process.id(), "VmHWM:"));
  };
  const int early = peak_kib_at(250), late = peak_kib_at(2300);
  CHECK(late - early < early / 50);
}

TEST_SUITE("gpu" * doctest::skip(gpu_count() == 0)) {
  TEST_CASE("ranks: over NCCL, a killed rank ends the job") {
    CHECK_CONTAINS(after_signalling_rank(true, 2, 1, 1, SIGKILL).err, "rank 1");
  }
  TEST_CASE("ranks: over NCCL, a stopped rank ends the job") { check_stopped_rank(true, 2, 2, 1); }
}

}  // namespace floe::test
