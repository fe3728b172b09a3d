// Grammars, by llguidance's C interface. Its Python wheel has that, and it needs no GIL.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "generation/sampling.h"

namespace asyncnnfw::generation {

// A model's tokens, as llguidance knows them. Any thread may use it.
class Vocabulary {
 public:
  // `tokens` has the bytes of each id. Those of a special token begin with 0xFF.
  Vocabulary(const std::string& library, const std::vector<std::string>& tokens,
             const std::vector<uint32_t>& end_tokens);

  // Takes llguidance's dialect of Lark. Throws ErrorKind::input with llguidance's message.
  std::unique_ptr<Constraint> constrain(const std::string& grammar) const;

 private:
  struct Api;
  class Matcher;
  std::shared_ptr<const Api> api_;
  std::shared_ptr<void> tokenizer_;
};

}  // namespace asyncnnfw::generation
