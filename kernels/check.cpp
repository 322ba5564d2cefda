#include "kernels/error.h"

void floe::fail_check(const char* file, int line, const char* condition) {
  fail("internal error at {}:{}: {}", file, line, condition);
}
