#include "scheduler/rows.h"

#include <cstring>

namespace asyncnnfw {
namespace {

// In pieces, so that a caller who cancels never waits long for its input back.
void copy_bytes(std::byte* to, const std::byte* from, size_t bytes, const Request& request) {
  constexpr size_t piece = 1 << 20;
  for (size_t done = 0; done < bytes && !request.ended; done += piece) {
    std::memcpy(to + done, from + done, std::min(piece, bytes - done));
  }
}

void copy_texts(std::byte* to, const std::byte* from, size_t bytes, Tensor& keeper) {
  std::span texts(reinterpret_cast<const Text*>(from), bytes / sizeof(Text));
  std::ranges::transform(texts, reinterpret_cast<Text*>(to),
                         [&](Text text) { return keeper.keep(text); });
}

struct Strided {
  std::byte* data;
  std::array<size_t, kMaxRank> strides;

  // The tensor from `row` on, along `row_axis`.
  Strided(const TensorView& tensor, int row_axis, int64_t row) : data(tensor.data) {
    size_t stride = item_size(tensor.dtype);
    for (int axis = tensor.shape.rank - 1; axis >= 0; --axis) {
      strides[axis] = stride;
      if (axis == row_axis) data += row * stride;
      stride *= tensor.shape[axis];
    }
  }
};

// Copies the corner of shape `extent` that starts at the given row of each tensor.
// Gives up if the request ends. Text still points at the same characters, unless there is a
// `keeper`.
void copy_rows(const TensorView& from, int64_t from_row, const TensorView& to, int64_t to_row,
               int row_axis, const Shape& extent, const Request& request,
               Tensor* keeper = nullptr) {
  Strided source(from, row_axis, from_row), target(to, row_axis, to_row);
  // Trailing axes that both tensors hold whole, and one more, make a single run of bytes.
  int outer = extent.rank;
  size_t run = item_size(from.dtype);
  while (outer > 0) {
    run *= extent[--outer];
    if (extent[outer] != from.shape[outer] || extent[outer] != to.shape[outer]) break;
  }
  auto copy = [&](auto& self, int axis, const std::byte* in, std::byte* out) -> void {
    if (axis == outer && keeper) return copy_texts(out, in, run, *keeper);
    if (axis == outer) return copy_bytes(out, in, run, request);
    for (int64_t i = 0; i < extent[axis] && !request.ended; ++i) {
      self(self, axis + 1, in + i * source.strides[axis], out + i * target.strides[axis]);
    }
  };
  if (run > 0) copy(copy, 0, source.data, target.data);
}

void fill(const TensorView& tensor, const std::byte* value) {
  size_t bytes = tensor.bytes(), done = std::min(item_size(tensor.dtype), bytes);
  std::memcpy(tensor.data, value, done);
  for (; done < bytes; done *= 2) {
    std::memcpy(tensor.data + done, tensor.data, std::min(done, bytes - done));
  }
}

// Gives `merged` the shape that holds input `i` of every slice, with any padding in place.
void prepare(const InputLayout& input, size_t i, std::span<const Slice> slices, int64_t rows,
             std::span<const int64_t> lengths, Tensor& merged) {
  Shape shape = slices[0].request->inputs[i].shape;
  bool uneven = false;
  for (const Slice& slice : input.padded ? slices : slices.first(0)) {
    const Shape& other = slice.request->inputs[i].shape;
    for (int axis = 0; axis < shape.rank; ++axis) {
      uneven |= axis != input.axis && other[axis] != shape[axis];
      shape[axis] = std::max(shape[axis], other[axis]);
    }
  }
  if (!lengths.empty()) {
    Shape longer = lengthened(input, shape, lengths);
    uneven |= longer != shape;
    shape = longer;
  }
  if (input.axis != kNoAxis) shape[input.axis] = rows;
  if (input.per_row) shape[0] = 1;
  merged.allocate(input.dtype, shape);
  if (uneven) fill(merged.view(), input.pad_value.data());
}

bool copy_whole(Request& request, std::span<Tensor> copies) {
  Request::Reading reading(request);
  if (!reading) return false;
  for (size_t i = 0; i < copies.size(); ++i) {
    const TensorView& input = request.inputs[i];
    copy_bytes(copies[i].allocate(input.dtype, input.shape), input.data, input.bytes(), request);
  }
  return !request.ended;
}

void check_outputs(const BatchLayout& layout, std::span<const Tensor> merged, int64_t rows,
                   bool padded, std::span<const TensorView> outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    const OutputLayout& output = layout.outputs[i];
    const Shape& shape = outputs[i].shape;
    auto require = [&](int axis, int64_t size, const char* fault) {
      if (axis < shape.rank && shape[axis] == size) return;
      throw Error(ErrorKind::inference, "output '" + output.name + "' " + fault + " on axis " +
                                            std::to_string(axis) + ": it has shape " +
                                            shape.text() + " for " + std::to_string(rows) +
                                            (rows == 1 ? " row" : " rows"));
    };
    require(output.axis, rows, "does not carry the batch");
    if (!padded) continue;
    // A size that verification never saw may depend on the length in a way that no Trim undoes.
    Shape verified = output.shape;
    verified[output.axis] = rows;
    for (auto [axis, source] : output.trims)
      verified[axis] = merged[source.input].shape[source.axis];
    for (int axis = 0; axis < verified.rank; ++axis)
      require(axis, verified[axis], "cannot be trimmed");
  }
}

bool is_padded(const BatchLayout& layout, std::span<const Slice> slices,
               std::span<const Tensor> merged) {
  for (size_t i = 0; i < merged.size(); ++i) {
    if (!layout.inputs[i].padded) continue;
    for (const Slice& slice : slices) {
      if (!merged[i].shape.admits(slice.request->inputs[i].shape, layout.inputs[i].axis))
        return true;
    }
  }
  return false;
}

// The slice's rows start at `row` of the batch.
void copy_out(const BatchLayout& layout, std::span<const TensorView> outputs, int64_t row,
              bool padded, const Slice& slice) {
  Request& request = *slice.request;
  std::unique_lock lock(request.rejoin_mutex, std::defer_lock);
  if (!slice.whole()) lock.lock();
  request.outputs.resize(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const OutputLayout& output = layout.outputs[i];
    Shape shape = outputs[i].shape;
    for (auto [axis, source] : output.trims) {
      if (padded) shape[axis] = request.inputs[source.input].shape[source.axis];
    }
    shape[output.axis] = request.rows;
    Tensor& own = request.outputs[i];
    if (!own.buffer.data()) {
      own.allocate(outputs[i].dtype, shape);
    } else if (own.shape != shape) {
      throw Error(ErrorKind::inference, "output '" + output.name +
                                            "' has a different shape for each row, so the rows "
                                            "cannot be joined; send one row in each request");
    }
    shape[output.axis] = slice.rows;
    copy_rows(outputs[i], row, own.view(), slice.first_row, output.axis, shape, request,
              own.dtype == DType::text ? &own : nullptr);
  }
}

}  // namespace

bool merge(const BatchLayout& layout, std::span<const Slice> slices, int64_t rows,
           std::span<Tensor> merged, std::span<const int64_t> lengths) {
  if (slices[0].request->as_is) return copy_whole(*slices[0].request, merged);
  auto is_paddable = [](const Slice& slice) { return slice.request->paddable; };
  if (!lengths.empty() && !std::ranges::all_of(slices, is_paddable)) lengths = {};
  for (size_t i = 0; i < merged.size(); ++i) {
    prepare(layout.inputs[i], i, slices, rows, lengths, merged[i]);
  }
  int64_t row = 0;
  for (const Slice& slice : slices) {
    Request::Reading reading(*slice.request);
    if (!reading) return false;
    for (size_t i = 0; i < merged.size(); ++i) {
      const TensorView& from = slice.request->inputs[i];
      int axis = layout.inputs[i].axis;
      if (axis == kNoAxis && &slice != slices.data()) continue;
      Shape extent = from.shape;
      if (layout.inputs[i].per_row && extent[0] > 1) axis = 0;
      if (axis != kNoAxis) extent[axis] = slice.rows;
      copy_rows(from, slice.first_row, merged[i].view(), row, axis, extent, *slice.request);
    }
    if (slice.request->ended) return false;
    row += slice.rows;
  }
  // Filler repeats the first row, which is valid wherever zeros might not be.
  for (size_t i = 0; i < merged.size(); ++i) {
    int axis = layout.inputs[i].axis;
    if (axis == kNoAxis) continue;
    TensorView batch = merged[i].view();
    Shape extent = batch.shape;
    extent[axis] = 1;
    for (int64_t filler = row; filler < rows; ++filler) {
      copy_rows(batch, 0, batch, filler, axis, extent, *slices[0].request);
    }
  }
  return rows == row || !slices[0].request->ended;
}

void split(const BatchLayout& layout, std::span<Slice> slices, int64_t rows,
           std::span<const Tensor> merged, std::span<const TensorView> outputs) {
  bool padded = is_padded(layout, slices, merged);
  check_outputs(layout, merged, rows, padded, outputs);
  int64_t row = 0;
  for (Slice& slice : slices) {
    try {
      copy_out(layout, outputs, row, padded, slice);
    } catch (...) {
      slice.error = current_error(ErrorKind::inference);
    }
    row += slice.rows;
  }
}

}  // namespace asyncnnfw
