#include <algorithm>
#include <charconv>

#include "kernels/error.h"
#include "runtime/text/jinja/lexer.h"
#include "runtime/text/jinja/syntax.h"

namespace floe::jinja {
namespace {

using Words = std::initializer_list<std::string_view>;

// Recursive descent, with Jinja's precedence: from `conditional`, the loosest, down to `primary`.
class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokenize(source)) {}

  // Statements up to one of `ends`, which is left as the next token.
  Node block(Words ends) {
    const Nesting nesting(*this);
    std::vector<Node> statements;
    while (!at(Token::kEnd)) {
      if (at(Token::kText)) {
        statements.push_back(make(Node::kOutput, "", literal(take().text)));
      } else if (take().kind == Token::kOpenOutput) {
        statements.push_back(make(Node::kOutput, "", tuple()));
        close_tag();
      } else if (at_any(ends)) {
        return node(Node::kBlock, "", std::move(statements));
      } else {
        statements.push_back(statement());
        close_tag();
      }
    }
    if (ends.size() > 0) refuse("line {}: {{% {} %}} is missing", peek().line, *ends.begin());
    return node(Node::kBlock, "", std::move(statements));
  }

 private:
  struct Nesting {
    explicit Nesting(Parser& parser) : depth(parser.depth_) { parser.check_depth(++depth); }
    ~Nesting() { --depth; }
    int& depth;
  };

  void check_depth(int depth) const {
    if (depth > kMaxSyntaxDepth) refuse("line {}: nesting over {} deep is not supported", peek().line, kMaxSyntaxDepth);
  }

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }
  const Token& take() { return tokens_[std::min(next_++, tokens_.size() - 1)]; }
  bool at(Token::Kind kind) const { return peek().kind == kind; }
  bool at(std::string_view word, size_t ahead = 0) const {
    return (peek(ahead).kind == Token::kName || peek(ahead).kind == Token::kSign) && peek(ahead).text == word;
  }
  bool at_any(Words words) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return at(word); });
  }
  bool take_if(std::string_view word) { return at(word) && ++next_; }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    refuse("line {}: expected {}; '{:.40}' is not supported there", peek().line, wanted, peek().text);
  }
  void expect(std::string_view word) {
    if (!take_if(word)) unexpected(fmt::format("'{}'", word));
  }
  std::string name() {
    if (!at(Token::kName)) unexpected("a name");
    return take().text;
  }
  void close_tag() {
    if (!at(Token::kClose)) unexpected("the end of the tag");
    take();
  }

  Node node(Node::Kind kind, std::string name, std::vector<Node> children) const {
    Node result{
        kind, std::move(children), std::move(name), {}, tokens_[std::clamp<size_t>(next_, 1, tokens_.size()) - 1].line};
    for (const Node& child : result.children) result.height = std::max(result.height, child.height + 1);
    check_depth(result.height);
    return result;
  }
  template <class... Nodes>
  Node make(Node::Kind kind, std::string name, Nodes... children) const {
    std::vector<Node> list;
    (list.push_back(std::move(children)), ...);
    return node(kind, std::move(name), std::move(list));
  }
  Node literal(Value value) const {
    Node result = make(Node::kLiteral, "");
    result.value = std::move(value);
    return result;
  }

  Node body(Words ends) {
    close_tag();
    return block(ends);
  }
  Node body_and_end(std::string_view end) {
    Node result = body({end});
    take();
    return result;
  }

  Node statement() {
    const int line = peek().line;
    const std::string keyword = name();
    if (keyword == "if") return if_statement();
    if (keyword == "for") return for_statement();
    if (keyword == "set") return set_statement();
    if (keyword == "macro") return macro_statement();
    if (keyword == "generation") return make(Node::kGenerated, "", body_and_end("endgeneration"));
    if (keyword == "break") return make(Node::kBreak, "");
    if (keyword == "continue") return make(Node::kContinue, "");
    refuse("line {}: {{% {} %}} is not supported here", line, keyword);
  }

  Node if_statement() {
    std::vector<Node> branches;
    do {
      branches.push_back(conditional());
      branches.push_back(body({"endif", "elif", "else"}));
    } while (take_if("elif"));
    if (take_if("else")) {
      branches.push_back(literal(true));
      branches.push_back(body({"endif"}));
    }
    take();
    return node(Node::kIf, "", std::move(branches));
  }

  Node target() {
    Node first = make(Node::kVariable, name());
    if (take_if(".")) return make(Node::kItem, "", std::move(first), literal(name()));
    if (!at(",")) return first;
    std::vector<Node> names{first};
    while (take_if(",")) names.push_back(make(Node::kVariable, name()));
    return node(Node::kList, "", std::move(names));
  }

  Node for_statement() {
    std::vector<Node> parts{target()};
    expect("in");
    parts.push_back(disjunction());
    parts.push_back(take_if("if") ? conditional() : literal(true));
    parts.push_back(body({"endfor", "else"}));
    parts.push_back(take_if("else") ? body({"endfor"}) : make(Node::kBlock, ""));
    take();
    return node(Node::kFor, "", std::move(parts));
  }

  Node set_statement() {
    Node assigned = target();
    Node value = take_if("=") ? tuple() : make(Node::kCaptured, "", body_and_end("endset"));
    return make(Node::kSet, "", std::move(assigned), std::move(value));
  }

  Node macro_statement() {
    const std::string macro = name();
    std::vector<Node> parts(1);
    expect("(");
    comma_separated(")", [&] {
      const std::string parameter = name();
      parts.push_back(make(Node::kKeyword, parameter, take_if("=") ? conditional() : literal({})));
    });
    parts[0] = body_and_end("endmacro");
    return node(Node::kMacro, macro, std::move(parts));
  }

  template <class ReadItem>
  void comma_separated(std::string_view close, const ReadItem& read_item) {
    while (!take_if(close)) {
      read_item();
      if (!at(close)) expect(",");
    }
  }

  // A tuple is a list.
  Node tuple() {
    std::vector<Node> items;
    items.push_back(conditional());
    if (!at(",")) return std::move(items[0]);
    while (take_if(",") && !at(")") && !at(Token::kClose)) items.push_back(conditional());
    return node(Node::kList, "", std::move(items));
  }

  Node conditional() {
    const Nesting nesting(*this);
    Node result = disjunction();
    while (take_if("if")) {
      Node condition = disjunction();
      result = make(Node::kChoice, "", std::move(condition), std::move(result),
                    take_if("else") ? conditional() : literal({}));
    }
    return result;
  }

  Node chain(Node::Kind kind, Words signs, Node (Parser::*operand)()) {
    Node result = (this->*operand)();
    while (at_any(signs)) {
      const std::string& sign = take().text;
      result = make(kind, sign, std::move(result), (this->*operand)());
    }
    return result;
  }

  Node disjunction() { return chain(Node::kOr, {"or"}, &Parser::conjunction); }
  Node conjunction() { return chain(Node::kAnd, {"and"}, &Parser::negation); }

  Node negation() {
    if (!take_if("not")) return comparison();
    const Nesting nesting(*this);
    return make(Node::kNot, "", negation());
  }

  Node comparison() {
    Node left = sum();
    const bool negated = at("in", 1) && take_if("not");
    if (!at_any({"==", "!=", "<", "<=", ">", ">=", "in"})) return left;
    const std::string& sign = take().text;
    Node result = make(Node::kOperator, sign, std::move(left), sum());
    return negated ? make(Node::kNot, "", std::move(result)) : std::move(result);
  }

  Node sum() { return chain(Node::kOperator, {"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain(Node::kOperator, {"~"}, &Parser::product); }
  Node product() { return chain(Node::kOperator, {"*", "/", "//", "%"}, &Parser::filtered); }

  Node filtered() {
    Node result = take_if("-") ? make(Node::kOperator, "-", literal(int64_t{0}), accessed()) : accessed();
    while (at_any({"|", "is"})) {
      result = take().text == "is" ? test(std::move(result)) : applied(Node::kFilter, name(), std::move(result));
    }
    return result;
  }

  Node test(Node input) {
    const bool negated = take_if("not");
    const std::string test_name = name();
    const bool bare_argument = at(Token::kString) || at(Token::kNumber) || at("[") ||
                               (at(Token::kName) && !at_any({"and", "or", "else", "if", "is"}));
    Node result = bare_argument ? make(Node::kTest, test_name, std::move(input), accessed())
                                : applied(Node::kTest, test_name, std::move(input));
    return negated ? make(Node::kNot, "", std::move(result)) : std::move(result);
  }

  std::vector<Node> with_arguments(std::vector<Node> nodes) {
    if (!take_if("(")) return nodes;
    comma_separated(")", [&] {
      if (!at("=", 1)) return nodes.push_back(conditional());
      const std::string keyword = name();
      take();
      nodes.push_back(make(Node::kKeyword, keyword, conditional()));
    });
    return nodes;
  }

  Node applied(Node::Kind kind, const std::string& function, Node input) {
    std::vector<Node> nodes;
    nodes.push_back(std::move(input));
    return node(kind, function, with_arguments(std::move(nodes)));
  }

  Node accessed() {
    Node result = primary();
    while (at_any({".", "["})) {
      if (take().text == "[") {
        result = subscript(std::move(result));
      } else if (at("(", 1)) {
        result = applied(Node::kMethod, name(), std::move(result));
      } else {
        result = make(Node::kItem, "", std::move(result), at(Token::kNumber) ? number() : literal(name()));
      }
    }
    return result;
  }

  Node subscript(Node object) {
    std::vector<Node> parts;
    parts.push_back(std::move(object));
    do {
      parts.push_back(at_any({":", "]"}) ? literal(nullptr) : conditional());
    } while (parts.size() < 4 && take_if(":"));
    expect("]");
    if (parts.size() == 3) parts.push_back(literal(nullptr));
    const Node::Kind kind = parts.size() == 2 ? Node::kItem : Node::kSlice;
    return node(kind, "", std::move(parts));
  }

  Node number() {
    const std::string& text = peek().text;
    const char* end = text.data() + text.size();
    int64_t integer = 0;
    double real = 0;
    const bool whole = text.find('.') == std::string::npos;
    const auto parsed = whole ? std::from_chars(text.data(), end, integer) : std::from_chars(text.data(), end, real);
    if (parsed.ec != std::errc()) unexpected("a 64-bit number");
    take();
    return literal(whole ? Value(integer) : Value(real));
  }

  Node primary() {
    if (at(Token::kNumber)) return number();
    if (at(Token::kString)) {
      std::string text;
      while (at(Token::kString)) text += take().text;
      return literal(text);
    }
    if (take_if("true") || take_if("True")) return literal(true);
    if (take_if("false") || take_if("False")) return literal(false);
    if (take_if("none") || take_if("None")) return literal(nullptr);
    if (at(Token::kName)) {
      const std::string word = name();
      return at("(") ? node(Node::kCall, word, with_arguments({})) : make(Node::kVariable, word);
    }
    if (take_if("(")) {
      Node inner = at(")") ? make(Node::kList, "") : tuple();
      expect(")");
      return inner;
    }
    std::vector<Node> items;
    if (take_if("[")) {
      comma_separated("]", [&] { items.push_back(conditional()); });
      return node(Node::kList, "", std::move(items));
    }
    if (!take_if("{")) unexpected("a value");
    comma_separated("}", [&] {
      items.push_back(conditional());
      expect(":");
      items.push_back(conditional());
    });
    return node(Node::kDict, "", std::move(items));
  }

  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace

Node parse(std::string_view source) {
  if (source.size() > kMaxTemplateBytes) refuse("a template over {} MiB is not read", kMaxTemplateBytes >> 20);
  return Parser(source).block({});
}

}  // namespace floe::jinja
