#include "engines/onert/session.h"

#include "engines/engine.h"

namespace asyncnnfw::onert {
namespace {

constinit std::mutex globals_mutex;

bool reports_missing_operator(std::string message) {
  for (char& letter : message) letter = std::tolower(static_cast<unsigned char>(letter));
  return mentions(message, {"unsupport", "not support", "only support", "supports only", "nyi",
                            "not implemented", "not yet supported"});
}

}  // namespace

Session::Globals::Globals(const Api& api, const Config& config) : api_(api), lock_(globals_mutex) {
  api_.set_process_config(config);
}

Session::Globals::~Globals() { api_.set_process_config({}); }

Session::Session(const Api& api) : api(api) {
  Globals globals(api, config);
  Messages messages;
  if (int status = api.create_session(&handle_)) {
    fail("nnfw_create_session", status, ErrorKind::model, messages.text());
  }
}

Session::~Session() {
  Messages discarded;
  if (running_) api.await.address(handle_);
  api.close_session(handle_);
}

// Newer builds keep the message in the session, and no longer print it.
std::string Session::explanation(const Messages& printed) const {
  std::string text = printed.text();
  if (!api.get_last_error_message.address) return text;
  std::vector<char> kept(1 << 16);  // Its last zero stays, and ends the text.
  api.get_last_error_message.address(handle_, kept.data(), kept.size() - 1);
  if (text.find(kept.data()) != text.npos) return text;
  return kept.data() + (text.empty() ? "" : "; " + text);
}

void Session::missing(const char* name) {
  throw Error(ErrorKind::unsupported,
              std::string("this onert has no ") + name +
                  "; it needs runtime 1.31: install 'onert==0.2.0.dev250922'");
}

void Session::fail(const char* name, int status, ErrorKind kind, std::string message) {
  if (mentions(message, {"cannot open shared object"})) {
    kind = ErrorKind::unsupported;
  } else if (mentions(message, {"No loaded backends"})) {
    kind = ErrorKind::unsupported;
    message += " Is the backend's driver or device there?";
  } else if (kind == ErrorKind::inference && reports_missing_operator(message)) {
    kind = ErrorKind::model;
  }
  if (message.empty()) message = "status " + std::to_string(status);
  throw Error(kind, "onert failed in " + std::string(name) + ": " + message);
}

}  // namespace asyncnnfw::onert
