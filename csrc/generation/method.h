#pragma once

namespace asyncnnfw::generation {

// Which streams may share a step.
enum class Sharing {
  none,
  equal_lengths,
  padded_left,   // Any. A shorter past has padding before it.
  padded_right,  // Any. A shorter past has padding after it, where its new token goes.
};

// How a model is run. The trials at open decide it, and the defaults ask the least of the model.
struct Method {
  Sharing sharing = Sharing::none;
  // Whether the engine adds to the cache where it lies. That implies padding on the right.
  bool in_place = false;
  // Whether it takes several new tokens onto a past, and none of them affects those before it. If
  // not, a prompt is computed whole.
  bool pieces = false;
  // Whether a lone stream's step gets a second row, in the last slot, which no stream may then
  // have. The int4 kernels of ONNX Runtime 1.32 give one row other logits than they give it among
  // several.
  bool filler = false;
  // Whether a stream that has lost its slot computes its answer again one token at a time, as it
  // did at first, because a quantized model rounds the tokens of a prompt differently.
  bool retraces = false;
};

}  // namespace asyncnnfw::generation
