#include "runtime/generate/completion.h"

#include <algorithm>

#include "kernels/random.h"
#include "runtime/io/content_hash.h"
#include "runtime/io/utf8.h"

namespace floe {

Completion::Completion(const Job& job, const RowFiles& files, const TextEncoder& encoder, const Tokenizer* tokenizer,
                       const GenerationOptions& options, Limits limits, int64_t batch_size)
    : files_(files),
      encoder_(encoder),
      tokenizer_(tokenizer),
      options_(options),
      limits_(std::move(limits)),
      row_options_(encoder.row_options()),
      demand_{.purpose = Purpose::Generate,
              .batch_size = batch_size,
              .example_name = "prompt",
              .beams = options.num_beams} {
  if (options.min_new_tokens > options.max_new_tokens.value_or(INT64_MAX))
    refuse("--min-new-tokens is above --max-new-tokens; lower it");
  row_options_.keep_written = true;
  ContentHash hash;
  const auto note = [&](const SourceRow& row) {
    const SearchRequest request = request_for(row, 0);
    demand_.add(std::ssize(request.prompt), std::ssize(request.prompt), request.cached_tokens());
    demand_.source_tokens = std::max(demand_.source_tokens, std::ssize(request.source));
    hash.add(as_message<int32_t>(request.source.empty() ? request.prompt : request.source));
    hash.add(row.written.dump());
  };
  if (options.prompt) {
    note(flag_row());
  } else {
    const std::string account = for_each_row(files, row_options_, [&](const SourceRow& row) {
      for (int64_t index = rows() + std::ssize(skipped_); index < row.place.index; ++index) skipped_.push_back(index);
      note(row);
    });
    if (!account.empty()) job.console.say(fmt::format("{}: {} prompts{}", files.name, rows(), account));
  }
  fingerprint_ = hash.value();
}

SourceRow Completion::flag_row() const {
  const std::string prompt = options_.prompt.value_or("");
  if (!utf8::is_valid(prompt)) refuse("the prompt is not UTF-8; convert it to UTF-8");
  return SourceRow(Row{{"messages", Row::array({{{"role", "user"}, {"content", prompt}}})}});
}

SearchRequest Completion::request_for(const SourceRow& row, int64_t index) const {
  SearchRequest request{.min_new_tokens = options_.min_new_tokens,
                        .stop_tokens = limits_.stop_tokens,
                        .beams = options_.num_beams,
                        .sampling = {options_.temperature, options_.top_p, options_.top_k},
                        .key = subkey(subkey(limits_.seed, "sampling"), index)};
  std::vector<int32_t> prompt =
      options_.prompt && !options_.chat ? encoder_.encode_text(*options_.prompt) : encoder_.encode_prompt(row);
  if (std::ssize(prompt) > limits_.longest_sequence)
    refuse("the prompt has {} tokens, and the limit is {}; shorten it", prompt.size(), limits_.longest_sequence);
  request.set_prompt(std::move(prompt), encoder_.decoder_start());
  const int64_t room = limits_.longest_sequence - std::ssize(request.prompt) + 1;  // the last token is never read
  request.max_new_tokens =
      std::min(room, options_.max_new_tokens.value_or(std::max(kDefaultNewTokens, options_.min_new_tokens)));
  if (options_.repetition_penalty != 1)
    request.rules.push_back(penalize_repetition(request.prompt, options_.repetition_penalty));
  return request;
}

// Decoded after the prompt's last tokens, so that a leading space survives.
std::string Completion::text_after(std::span<const int32_t> prompt, std::span<const int32_t> generated) const {
  std::vector<int32_t> ids(prompt.end() - std::min<int64_t>(8, std::ssize(prompt)), prompt.end());
  const std::string before = tokenizer_->decode(ids, SpecialTokens::kWithout);
  ids.insert(ids.end(), generated.begin(), generated.end());
  const std::string all = tokenizer_->decode(ids, SpecialTokens::kWithout);
  return all.starts_with(before) ? all.substr(before.size()) : tokenizer_->decode(generated, SpecialTokens::kWithout);
}

Decoding::RowStarter Completion::starter() const {
  if (options_.prompt) {
    return [this](int64_t) {
      const SearchRequest request = request_for(flag_row(), 0);
      return std::make_unique<SingleSearch>(
          request, [this, prompt = request.prompt](auto generated) { return text_after(prompt, generated); });
    };
  }
  return [this, stream = std::make_shared<RowStream>(files_, row_options_), next = int64_t{0}](int64_t index) mutable {
    SourceRow row;
    while (next <= index) {
      if (!stream->next(row)) refuse("{} has lost rows since the job began", files_.name);
      next += std::ranges::binary_search(skipped_, row.place.index) ? 0 : 1;
    }
    const SearchRequest request = request_for(row, index);
    const bool with_ids =
        tokenizer_ == nullptr || row.peek("input_ids") != nullptr || row.peek("prompt_ids") != nullptr;
    return std::make_unique<SingleSearch>(
        request, [this, with_ids, prompt = request.prompt,
                  written = std::move(row.written)](std::span<const int32_t> generated) mutable {
          if (tokenizer_ != nullptr) written.add("prediction", text_after(prompt, generated));
          if (with_ids) written.add("prediction_ids", std::vector(generated.begin(), generated.end()));
          return written.dump();
        });
  };
}

}  // namespace floe
