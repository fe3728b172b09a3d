#include "generation/grammar.h"

#include <cmath>
#include <string_view>
#include <utility>

#include "support/error.h"
#include "support/library.h"

namespace asyncnnfw::generation {
namespace llguidance {

// LlgTokenizerInitV2.
struct TokenizerInit {
  size_t size = sizeof(TokenizerInit);
  uint32_t token_count = 0, end_token = 0;
  const uint32_t* lengths = nullptr;
  const char *bytes = nullptr, *json = nullptr;
  bool encodes_only_text = false;
  void* encode = nullptr;
  // It then allows every way to spell a text in tokens, and leaves the choice to the model.
  bool has_no_encoder = true;
  const void *encoder_data = nullptr, *slices = nullptr;
  const uint32_t* other_end_tokens = nullptr;
  uint32_t other_end_token_count = 0;
};

// LlgConstraintInit. The library fills in the rest, which has grown from version to version.
struct MatcherInit {
  const void* tokenizer;
  uint32_t buffer_log_level, stderr_log_level;
  bool may_skip_ahead, may_go_back;
  size_t most_items_in_a_row;
  uint64_t rest[128];
};

}  // namespace llguidance

struct Vocabulary::Api {
  explicit Api(const Library& library) {
    library.bind(new_tokenizer, "llg_new_tokenizer_v2");
    library.bind(free_tokenizer, "llg_free_tokenizer");
    library.bind(set_defaults, "llg_constraint_init_set_defaults");
    library.bind(new_matcher, "llg_new_matcher");
    library.bind(free_matcher, "llg_free_matcher");
    library.bind(get_error, "llg_matcher_get_error");
    library.bind(compute_mask, "llg_matcher_compute_mask");
    library.bind(get_mask, "llg_matcher_get_mask");
    library.bind(consume_token, "llg_matcher_consume_token");
    library.bind(is_stopped, "llg_matcher_is_stopped");
  }

  void* (*new_tokenizer)(const llguidance::TokenizerInit*, char* error, size_t error_size);
  void (*free_tokenizer)(void*);
  void (*set_defaults)(llguidance::MatcherInit*, const void* tokenizer);
  void* (*new_matcher)(const llguidance::MatcherInit*, const char* dialect, const char* grammar);
  void (*free_matcher)(void*);
  const char* (*get_error)(void*);
  int32_t (*compute_mask)(void*);
  const uint32_t* (*get_mask)(void*);
  int32_t (*consume_token)(void*, uint32_t);
  bool (*is_stopped)(const void*);
};

class Vocabulary::Matcher : public Constraint {
 public:
  Matcher(std::shared_ptr<const Api> api, void* matcher)
      : api_(std::move(api)), matcher_(matcher, api_->free_matcher) {
    check("");
    // The first mask shows a grammar that no text fits.
    api_->compute_mask(matcher_.get());
    check("");
  }

  void restrict(std::span<float> logits) override {
    if (!std::exchange(has_mask_, false)) api_->compute_mask(matcher_.get());
    check(kCannotGoOn);
    const uint32_t* mask = api_->get_mask(matcher_.get());
    for (size_t id = 0; id < logits.size(); ++id) {
      if (!(mask[id / 32] >> id % 32 & 1)) logits[id] -= INFINITY;  // A NaN must stay one.
    }
  }

  bool accept(int32_t token) override {
    api_->consume_token(matcher_.get(), token);
    check(kCannotGoOn);
    return api_->is_stopped(matcher_.get());
  }

 private:
  static constexpr const char* kCannotGoOn = "the answer cannot go on within its schema: ";

  void check(const char* preface) const {
    if (const char* error = api_->get_error(matcher_.get())) {
      std::string_view text = error;  // The later lines are the parser's state.
      throw Error(ErrorKind::input, preface + std::string(text.substr(0, text.find('\n'))));
    }
  }

  const std::shared_ptr<const Api> api_;
  const std::unique_ptr<void, void (*)(void*)> matcher_;  // It keeps the tokenizer alive.
  bool has_mask_ = true;
};

Vocabulary::Vocabulary(const std::string& library, const std::vector<std::string>& tokens,
                       const std::vector<uint32_t>& end_tokens)
    : api_(std::make_shared<Api>(Library(library))) {
  std::string bytes;
  std::vector<uint32_t> lengths;
  for (const std::string& token : tokens) {
    bytes += token;
    lengths.push_back(token.size());
  }
  llguidance::TokenizerInit init{.token_count = uint32_t(tokens.size()),
                                 .end_token = end_tokens.at(0),
                                 .lengths = lengths.data(),
                                 .bytes = bytes.data(),
                                 .other_end_tokens = end_tokens.data() + 1,
                                 .other_end_token_count = uint32_t(end_tokens.size() - 1)};
  char error[512] = "";
  void* tokenizer = api_->new_tokenizer(&init, error, sizeof error);
  if (!tokenizer) {
    throw Error(ErrorKind::unsupported, std::string("llguidance refuses the tokenizer: ") + error);
  }
  tokenizer_.reset(tokenizer, api_->free_tokenizer);
}

std::unique_ptr<Constraint> Vocabulary::constrain(const std::string& grammar) const {
  llguidance::MatcherInit init{};
  api_->set_defaults(&init, tokenizer_.get());
  init.buffer_log_level = init.stderr_log_level = 0;
  init.most_items_in_a_row = 10'000;  // Each optional property of an object takes four.
  return std::make_unique<Matcher>(api_, api_->new_matcher(&init, "lark", grammar.c_str()));
}

}  // namespace asyncnnfw::generation
