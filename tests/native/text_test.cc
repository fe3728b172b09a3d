// Who owns the characters of text, which the sanitizers can see and the Python tests cannot.
#include <random>

#include "check.h"
#include "scheduler/rows.h"
#include "worker/protocol.h"

using namespace asyncnnfw;

namespace {

// Too long to be stored inside a std::string.
std::string word(int number) { return std::string(40, '.') + std::to_string(number); }

Tensor words(int64_t count, int first) {
  Tensor tensor;
  tensor.allocate(DType::text, {count});
  for (Text& text : tensor.view().texts()) text = tensor.keep(word(first++));
  return tensor;
}

bool counts_from(const TensorView& tensor, int first) {
  return std::ranges::all_of(tensor.texts(), [&](Text text) { return text == word(first++); });
}

RequestPtr request_of(const BatchLayout& layout, int64_t rows, int first) {
  auto request = std::make_shared<Request>();
  request->inputs = {request->texts.emplace_back(words(rows, first)).view()};
  CHECK(layout.measure(*request));
  return request;
}

}  // namespace

TEST(text_that_is_split_and_rejoined_outlives_each_batch) {
  BatchLayout layout{.inputs = {{.dtype = DType::text, .shape = {kDynamic}, .axis = 0}},
                     .outputs = {{"y", 0}},
                     .splittable = true};
  RequestPtr small = request_of(layout, 1, 100), large = request_of(layout, 5, 200);
  for (Batch batch : {Batch{{large, 0, 3}}, Batch{{small, 0, 1}, {large, 3, 2}}}) {
    Tensor merged, output;
    CHECK(merge(layout, batch, 4, {&merged, 1}));
    output.assign(merged.view());
    TensorView view = output.view();
    split(layout, batch, 4, {&merged, 1}, {&view, 1});
  }
  small->texts.clear();
  large->texts.clear();
  CHECK(counts_from(small->outputs[0].view(), 100));
  CHECK(large->outputs[0].shape == Shape{5} && counts_from(large->outputs[0].view(), 200));
}

TEST(text_in_a_message_stays_inside_it_however_it_is_garbled) {
  worker::Channel channel;
  Tensor tensor = words(3, 7);
  std::mt19937 random(0);
  int noticed = 0;
  for (int round = 0; round < 2000; ++round) {
    worker::Writer{channel}(tensor);
    if (round > 0) channel.reserve(80)[4 + random() % 76] = std::byte(random());
    try {
      worker::Reader read(channel);
      auto view = read.next<TensorView>();
      CHECK(round > 0 || counts_from(view, 7));
      size_t size = 0;
      for (Text text : view.texts()) size += text.size();
      CHECK(size <= channel.message().size());
    } catch (const worker::Garbled&) {
      ++noticed;
    }
  }
  CHECK(noticed > 100);
}
