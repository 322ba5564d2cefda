#define DOCTEST_CONFIG_IMPLEMENT
#include <cstdlib>

#include "tests/support/test_support.h"

// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  const floe::test::TempFolder cache;  // keeps tests out of the user's token cache
  setenv("XDG_CACHE_HOME", cache.path().c_str(), 1);
  return doctest::Context(argc, argv).run();
}
