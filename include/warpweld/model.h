// Running a model that `warpweld.save` wrote.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "warpweld/function.h"

namespace warpweld {
inline namespace library {

// A tensor that shares the ownership of its memory. The last owner frees it, in the order of `place.stream`.
struct Array : Tensor {
  // A copy, at that place, of a tensor in the host's memory. It waits for the stream.
  static Array upload(Runtime& runtime, const Place& place, const Tensor& on_host);

  // The elements in row-major order. It waits for the stream.
  template <class Element>
  std::vector<Element> download() const {
    std::vector<Element> elements(element_count());
    download(elements.data(), sizeof(Element));
    return elements;
  }

  std::size_t element_count() const;

  Runtime* runtime = nullptr;
  Place place = on_emulator();
  std::shared_ptr<const void> memory;  // Null for a view of the caller's tensor.

 private:
  void download(void* elements, std::size_t element_bytes) const;
};

// Thread-safe, unless the model updates its buffers. Copies share the weights.
class Model {
 public:
  using Input = std::variant<Tensor, std::int64_t>;

  // Copies the weights to the place, but for the `replaced`, which are the caller's tensors there and must
  // outlive the model. Throws a UserError if the file is damaged, or if the model needs PyTorch.
  static Model load(Runtime& runtime, const std::filesystem::path& path, const Place& place,
                    const std::map<std::string, Tensor>& replaced = {});

  // The tensors and dynamic integers among the model's arguments, in the order of `input_names`, give the
  // tensors among its results. On a GPU this enqueues the work and returns. Throws a UserError, before
  // anything runs, if an input does not suit the model.
  std::vector<Array> operator()(const std::vector<Input>& inputs, std::optional<Stream> stream = {}) const;

  std::vector<std::string> input_names() const;
  const std::map<std::string, Array>& weights() const;  // Parameters, buffers and constants.

 private:
  struct State;
  explicit Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  std::shared_ptr<const State> state_;
};

}  // namespace library
}  // namespace warpweld
