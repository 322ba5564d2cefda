#include <algorithm>

#include "kernels/error.h"
#include "runtime/text/jinja/builtins.h"

namespace floe::jinja {
namespace {

bool holds(const Value& whole, const Value& part) {
  if (whole.is(Value::kUndefined)) return false;
  if (whole.is(Value::kString)) return find_text(whole.string(), part.string()) != std::string_view::npos;
  if (whole.is(Value::kDict)) return part.is(Value::kString) && !whole.member(part.string()).is(Value::kUndefined);
  return std::find(whole.list().begin(), whole.list().end(), part) != whole.list().end();
}

Value repeated(const std::string& text, int64_t count) {
  std::string result;
  for (int64_t done = 0; done < count && !text.empty(); ++done) check_value_size((result += text).size());
  return result;
}

Value integer_arithmetic(std::string_view sign, int64_t left, int64_t right) {
  int64_t result = 0;
  const bool overflow = sign == "+"   ? __builtin_add_overflow(left, right, &result)
                        : sign == "-" ? __builtin_sub_overflow(left, right, &result)
                        : sign == "*" ? __builtin_mul_overflow(left, right, &result)
                                      : left == INT64_MIN;
  if (overflow) refuse("integers beyond 64 bits are not supported");
  if (sign != "//" && sign != "%") return result;
  // Python rounds towards minus infinity.
  const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
  return sign == "//" ? left / right - rounded_up : left % right + (rounded_up ? right : 0);
}

Value arithmetic(std::string_view sign, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) {
    refuse("'{}' is not supported between {} and {}", sign, left.kind_name(), right.kind_name());
  }
  const double a = left.number(), b = right.number();
  if (b == 0 && (sign == "/" || sign == "//" || sign == "%")) refuse("division by zero");
  if (sign == "/") return a / b;
  if (left.is(Value::kFloat) || right.is(Value::kFloat)) {
    if (sign == "+") return a + b;
    if (sign == "-") return a - b;
    if (sign == "*") return a * b;
  }
  return integer_arithmetic(sign, left.integer(), right.integer());
}

}  // namespace

Value Arguments::get(size_t index, std::string_view name, const Value& fallback) const {
  if (index < positional.size()) return positional[index];
  const auto found = std::ranges::find(keywords, name, &Dict::value_type::first);
  return found == keywords.end() ? fallback : found->second;
}

void Arguments::allow(std::string_view function, std::initializer_list<std::string_view> parameters) const {
  if (positional.size() > parameters.size())
    refuse("{} with {} arguments is not supported", function, positional.size());
  for (const auto& [name, value] : keywords) {
    if (std::ranges::count(parameters, name) == 0) refuse("the argument '{}' of {} is not supported", name, function);
  }
}

Value apply_operator(std::string_view sign, const Value& left, const Value& right) {
  if (sign == "==") return left == right;
  if (sign == "!=") return left != right;
  if (sign == "<") return left < right;
  if (sign == ">") return right < left;
  if (sign == "<=") return !(right < left);
  if (sign == ">=") return !(left < right);
  if (sign == "in") return holds(right, left);
  if (sign == "~") return to_text(left) + to_text(right);
  if (sign == "+" && left.is(Value::kString)) return left.string() + right.string();
  if (sign == "*" && left.is(Value::kString)) return repeated(left.string(), right.integer());
  if (sign == "+" && left.is(Value::kList)) {
    List items = left.list();
    items.insert(items.end(), right.list().begin(), right.list().end());
    return items;
  }
  return arithmetic(sign, left, right);
}

Value item_of(const Value& object, const Value& key) {
  if (object.is(Value::kUndefined)) refuse("'{:.40}' is read from an undefined value", to_text(key));
  if (key.is(Value::kString) && (object.is(Value::kDict) || object.is(Value::kNamespace)))
    return object.member(key.string());
  if (key.is(Value::kInteger) && object.is(Value::kString)) return item_of(object.elements(), key);
  if (!key.is(Value::kInteger) || !object.is(Value::kList)) return {};
  const int64_t size = std::ssize(object.list()), index = key.integer() + (key.integer() < 0 ? size : 0);
  return index >= 0 && index < size ? object.list()[index] : Value();
}

Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step) {
  const List items = object.is(Value::kString) ? object.elements() : object.list();
  const int64_t size = std::ssize(items);
  const int64_t stride = step.is(Value::kNone) ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) refuse("a slice's step is zero");
  const int64_t lowest = stride > 0 ? 0 : -1, highest = lowest + size;
  const auto bound = [&](const Value& given, int64_t fallback) {
    return given.is(Value::kNone) ? fallback
                                  : std::clamp(given.integer() + (given.integer() < 0 ? size : 0), lowest, highest);
  };
  const int64_t end = bound(stop, stride > 0 ? highest : lowest);
  List result;
  for (int64_t at = bound(start, stride > 0 ? lowest : highest); stride > 0 ? at < end : at > end; at += stride) {
    result.push_back(items[at]);
  }
  return object.is(Value::kString) ? call_method("join", "", {List(1, result)}) : result;
}

bool apply_test(std::string_view name, const Value& input, const Arguments& arguments) {
  arguments.allow(name, {"other"});
  const Value other = arguments.get(0, "other");
  if (name == "defined") return !input.is(Value::kUndefined);
  if (name == "undefined") return input.is(Value::kUndefined);
  if (name == "none") return input.is(Value::kNone);
  if (name == "string") return input.is(Value::kString);
  if (name == "mapping") return input.is(Value::kDict);
  if (name == "boolean") return input.is(Value::kBool);
  if (name == "integer") return input.is(Value::kInteger);
  if (name == "float") return input.is(Value::kFloat);
  if (name == "number") return input.is_number();
  if (name == "true" || name == "false") return input.is(Value::kBool) && input.truthy() == (name == "true");
  if (name == "even" || name == "odd") return (input.integer() % 2 == 0) == (name == "even");
  if (name == "iterable" || name == "sequence") {
    return input.is(Value::kString) || input.is(Value::kList) || input.is(Value::kDict) || input.is(Value::kUndefined);
  }
  if (name == "equalto" || name == "eq" || name == "==") return input == other;
  if (name == "ne" || name == "!=") return input != other;
  if (name == "in") return holds(other, input);
  refuse("the test '{}' is not supported", name);
}

}  // namespace floe::jinja
