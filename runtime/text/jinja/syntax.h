#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/jinja/value.h"

namespace floe::jinja {

constexpr size_t kMaxTemplateBytes = size_t{1} << 20;
constexpr int kMaxSyntaxDepth = 128;

struct Node {
  // Each kind is followed by its children.
  enum Kind {
    kLiteral,    // none; `value`
    kVariable,   // none; `name`
    kList,       // the items
    kDict,       // key, value, key, value...
    kItem,       // object, key
    kSlice,      // object, start, stop, step
    kNot,        // operand
    kOperator,   // left, right; `name` is its sign
    kAnd,        // left, right
    kOr,         // left, right
    kChoice,     // condition, then, else
    kKeyword,    // the value of the argument `name`
    kCall,       // the arguments of the function or macro `name`
    kMethod,     // object, arguments; `name`
    kFilter,     // input, arguments; `name`
    kTest,       // input, arguments; `name`
    kCaptured,   // a block, whose output is the value
    kBlock,      // statements
    kOutput,     // expression
    kIf,         // condition, block, condition, block...
    kFor,        // target, sequence, condition, block, block for an empty sequence
    kSet,        // target, expression; a target is a variable, a list of them or a namespace's item
    kMacro,      // block, then a kKeyword with its default for each parameter; `name`
    kGenerated,  // block; transformers' {% generation %}
    kBreak,
    kContinue,
  } kind = kLiteral;
  std::vector<Node> children;
  std::string name;
  Value value;
  int line = 0, height = 1;
};

// A kBlock. Refuses bad syntax, and statements outside the subset by name, with the line.
Node parse(std::string_view source);

}  // namespace floe::jinja
