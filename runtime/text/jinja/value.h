#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace floe::jinja {

constexpr size_t kMaxValueBytes = size_t{128} << 20;
constexpr int kMaxValueDepth = 96;

class Value;
struct Node;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<std::string, Value>>;  // in the order of insertion

// A Python value as a template sees it. Copies are cheap. Only a namespace can change, and it cannot be put inside
// another value, so there are no cycles.
class Value {
 public:
  enum Kind { kUndefined, kNone, kBool, kInteger, kFloat, kString, kList, kDict, kNamespace, kMacro };

  Value() = default;
  Value(std::nullptr_t) : data_(nullptr) {}
  Value(bool value) : data_(value) {}
  Value(int64_t value) : data_(value) {}
  Value(double value) : data_(value) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items);
  Value(Dict entries);
  static Value make_namespace(Dict entries);
  static Value make_macro(const Node& definition);

  Kind kind() const { return static_cast<Kind>(data_.index()); }
  bool is(Kind wanted) const { return kind() == wanted; }
  bool is_number() const { return is(kBool) || is(kInteger) || is(kFloat); }
  std::string_view kind_name() const;
  // About the bytes that walking the whole value touches.
  size_t weight() const { return weight_; }

  // Each refuses a value of another kind.
  int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const List& list() const;
  const Dict& dict() const;  // of a namespace too
  const Node& macro() const;

  // Of a dict or a namespace; undefined if there is none.
  Value member(std::string_view key) const;
  void set_member(const std::string& key, const Value& value) const;
  // What a loop goes over: items, keys or characters.
  List elements() const;

  bool truthy() const;
  bool operator==(const Value& other) const;
  bool operator<(const Value& other) const;

 private:
  void expect(Kind wanted) const;
  void hold(const Value& inner);

  std::variant<std::monostate, std::nullptr_t, bool, int64_t, double, std::shared_ptr<const std::string>,
               std::shared_ptr<const List>, std::shared_ptr<const Dict>, std::shared_ptr<Dict>, const Node*>
      data_;
  size_t weight_ = 32;
  int depth_ = 0;
};

// Refuses a size above kMaxValueBytes.
void check_value_size(size_t bytes);
// Replaces the key's value, or adds it at the end.
void assign(Dict& dict, const std::string& key, const Value& value);

// As Python's str().
std::string to_text(const Value& value);

struct JsonStyle {
  std::optional<int64_t> indent;
  std::string item_separator = ", ", key_separator = ": ";
  bool sort_keys = false;
};
// As Python's json.dumps(ensure_ascii=False).
std::string to_json(const Value& value, const JsonStyle& style);

}  // namespace floe::jinja
