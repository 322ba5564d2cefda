#include "runtime/text/wer.h"

#include "tests/support/test_support.h"

namespace floe::test {

TEST_CASE("WER counts the fewest word edits") {
  CHECK(count_word_errors("a b c", " a\tb\u00a0 c\n").edits == 0);
  CHECK(count_word_errors("a b c d", "b c x d e").edits == 3);
  CHECK(count_word_errors("k i t t e n", "s i t t i n g").edits == 3);
  CHECK(count_word_errors("a b", "").percent() == 100);
  CHECK(count_word_errors("", "a b").edits == 2);
  CHECK(count_word_errors("", "").percent() == 0);
}

TEST_CASE("corpus WER weighs rows by their words, raw and normalised") {
  WerCounts counts;
  counts.add("Yes.", "yes");
  counts.add("one two three", "one two tree");
  CHECK(counts.raw.percent() == 50);
  CHECK(counts.normalized.percent() == 25);
}

TEST_CASE("the WER normaliser drops case, punctuation and asides, and keeps combining marks") {
  CHECK(normalize_transcript(" Hello, [noise] World! (laughs) It's <unk>$5.") == "hello world it s 5");
  CHECK(normalize_transcript("a () b (open [too") == "a b open too");
  CHECK(normalize_transcript("ﬁn CAFE\u0301 ΟΔΟΣ ❤\ufe0f") == "fin café οδος");
  CHECK(normalize_transcript("मी मराठी बोलतो।") == "मी मराठी बोलतो");
  WerCounts counts;
  counts.add("मी बोलतो", "मी बोलते");  // only a vowel sign differs
  CHECK(counts.normalized.percent() == 50);
}

}  // namespace floe::test
