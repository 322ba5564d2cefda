#pragma once

namespace floe {
[[noreturn]] void fail_check(const char* file, int line, const char* condition);
}

// An internal invariant, checked in every build. Apart from error.h because nvcc cannot compile fmt's checks.
#define FLOE_CHECK(condition) ((condition) ? void() : ::floe::fail_check(__FILE__, __LINE__, #condition))
