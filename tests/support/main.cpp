#define DOCTEST_CONFIG_IMPLEMENT
#include <cstdlib>

#include "tests/support/test_support.h"

namespace {

std::string closing_lines;

// doctest's own summary counts filtered tests as skipped, and names none.
class Summary : public doctest::IReporter {
 public:
  explicit Summary(const doctest::ContextOptions&) {}

  void test_case_skipped(const doctest::TestCaseData& test) override {
    if (!test.m_skip) return;
    closing_lines += "skipped: " + std::string(test.m_name) + "\n";
    ++skipped_;
  }
  void test_run_end(const doctest::TestRunStats& run) override {
    closing_lines += std::to_string(run.numTestCasesPassingFilters - run.numTestCasesFailed) + " passed, " +
                     std::to_string(run.numTestCasesFailed) + " failed, " + std::to_string(skipped_) + " skipped\n";
  }

  void report_query(const doctest::QueryData&) override {}
  void test_run_start() override {}
  void test_case_start(const doctest::TestCaseData&) override {}
  void test_case_reenter(const doctest::TestCaseData&) override {}
  void test_case_end(const doctest::CurrentTestCaseStats&) override {}
  void test_case_exception(const doctest::TestCaseException&) override {}
  void subcase_start(const doctest::SubcaseSignature&) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData&) override {}
  void log_message(const doctest::MessageData&) override {}

 private:
  int skipped_ = 0;
};

REGISTER_LISTENER("summary", 0, Summary);

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  const floe::test::TempFolder cache;  // keeps tests out of the user's token cache
  setenv("XDG_CACHE_HOME", cache.path().c_str(), 1);
  const int status = doctest::Context(argc, argv).run();
  std::cout << closing_lines;
  return status;
}
