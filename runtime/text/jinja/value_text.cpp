#include <algorithm>

#include "kernels/error.h"
#include "runtime/text/jinja/value.h"

namespace floe::jinja {
namespace {

// Writes a value as JSON, or as Python's repr(), which differs only in its quotes and constants.
struct ValueWriter {
  const JsonStyle& style;
  bool python;
  std::string out;

  void write_string(std::string_view text) {
    const bool single =
        python && (text.find('\'') == std::string_view::npos || text.find('"') != std::string_view::npos);
    const char quote = single ? '\'' : '"';
    const std::string_view controls = python ? "\n\r\t" : "\n\r\t\b\f";
    out += quote;
    for (const char c : text) {
      if (c == quote || c == '\\') {
        out += {'\\', c};
      } else if (const size_t control = controls.find(c); control != std::string_view::npos) {
        out += {'\\', "nrtbf"[control]};
      } else if (static_cast<uint8_t>(c) < 0x20) {
        out += fmt::format("\\{}{:02x}", python ? "x" : "u00", static_cast<int>(c));
      } else {
        out += c;
      }
    }
    out += quote;
  }

  void start_line(int depth) {
    if (style.indent) out.append("\n").append(std::clamp<int64_t>(*style.indent, 0, 64) * depth, ' ');
  }

  void write_container(const Value& value, int depth) {
    const bool is_dict = value.is(Value::kDict);
    Dict entries;
    if (is_dict) {
      entries = value.dict();
      if (style.sort_keys) std::ranges::sort(entries, {}, &Dict::value_type::first);
    }
    const size_t count = is_dict ? entries.size() : value.list().size();
    out += is_dict ? '{' : '[';
    for (size_t index = 0; index < count; ++index) {
      if (index > 0) out += style.item_separator;
      start_line(depth + 1);
      if (is_dict) {
        write_string(entries[index].first);
        out += style.key_separator;
      }
      write(is_dict ? entries[index].second : value.list()[index], depth + 1);
      check_value_size(out.size());
    }
    if (count > 0) start_line(depth);
    out += is_dict ? '}' : ']';
  }

  void write(const Value& value, int depth) {
    switch (value.kind()) {
      case Value::kNone:
        out += python ? "None" : "null";
        return;
      case Value::kBool:
        out += value.truthy() ? (python ? "True" : "true") : (python ? "False" : "false");
        return;
      case Value::kInteger:
        out += std::to_string(value.integer());
        return;
      case Value::kFloat: {
        const std::string digits = fmt::format("{}", value.number());
        out += digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
        return;
      }
      case Value::kString:
        return write_string(value.string());
      case Value::kList:
      case Value::kDict:
        return write_container(value, depth);
      default:
        refuse("{} cannot be written out", value.kind_name());
    }
  }
};

std::string written(const Value& value, const JsonStyle& style, bool python) {
  ValueWriter writer{style, python};
  writer.write(value, 0);
  return std::move(writer.out);
}

}  // namespace

std::string to_text(const Value& value) {
  if (value.is(Value::kString)) return value.string();
  return value.is(Value::kUndefined) ? "" : written(value, {}, true);
}

std::string to_json(const Value& value, const JsonStyle& style) { return written(value, style, false); }

}  // namespace floe::jinja
