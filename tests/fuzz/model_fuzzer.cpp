// Whatever a file holds, opening it as a saved model succeeds or throws a UserError. It runs in the
// repository's root.
#include <cstdint>
#include <cstdlib>

#include "saved/entry_names.h"
#include "saved/graph_forms.h"
#include "saved/model_file.h"

namespace warpweld::saved {
namespace {

void open_unless_refused(const std::function<Archive()>& archive) {
  try {
    const ModelFile file("input", archive);
    decode_graph(Json::parse(encode_graph(file.graph()), "the graph written again"));
  } catch (const FormatError&) {
    std::abort();  // It has not named the file, or what was read cannot be written.
  } catch (const UserError&) {
    return;
  }
}

// No fuzzer guesses a checksum, so the bytes also stand for each of the entries that are parsed.
void open_as_each_layer(std::string_view bytes) {
  const std::shared_ptr<const std::byte> borrowed(Entry::of_text(bytes).bytes.data(),
                                                  [](const std::byte*) {});
  open_unless_refused([&] { return Archive(borrowed, bytes.size()); });

  static const ModelFile kept("tests/python/models/format_1.ww");
  for (const std::string_view replaced : {graph_entry, manifest_entry}) {
    Entries entries;
    for (const Weight& weight : kept.manifest().weights)
      entries[weight.names[0]] = kept.peek(weight.names[0]);
    for (const std::string_view name : {graph_entry, manifest_entry})
      entries[std::string(name)] = name == replaced ? Entry::of_text(bytes) : kept.peek(name);
    open_unless_refused([&] { return Archive(entries, {{std::string(format_key), "1"}}); });
  }
}

}  // namespace
}  // namespace warpweld::saved

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  warpweld::saved::open_as_each_layer({reinterpret_cast<const char*>(data), size});
  return 0;
}
