// Whatever an entry's file holds, loading it gives nothing, or the value that would be stored as those bytes.
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/text.h"
#include "runtime/disk_cache.h"
#include "runtime/fields.h"
#include "runtime/hash.h"
#include "runtime/nvrtc.h"

namespace warpweld {
namespace {

constexpr std::string_view key = "key";

class OneEntry {
 public:
  OneEntry() {
    cache_.store(key, "");
    path_ = std::filesystem::directory_iterator(directory_)->path();
  }
  OneEntry(const OneEntry&) = delete;
  ~OneEntry() { std::filesystem::remove_all(directory_); }

  std::optional<std::string> load_from(const std::string& contents) const {
    std::ofstream(path_, std::ios::binary) << contents;
    return cache_.load(key);
  }

 private:
  static std::string new_directory() {
    std::string name = std::filesystem::temp_directory_path() / "warpweld-fuzz.XXXXXX";
    if (mkdtemp(name.data()) == nullptr) std::abort();
    return name;
  }

  std::string directory_ = new_directory();
  DiskCache cache_{{.cache_directory = directory_}};
  std::filesystem::path path_;
};

std::string with_checksum(const std::string& body) { return digest(body) + body; }

void load_as_each_layer(const std::string& bytes) {
  static const OneEntry entry;
  // No fuzzer guesses a checksum, so the bytes also stand for what lies inside one.
  const std::string intact = with_checksum(pack_fields({key, bytes}));
  for (const std::string& contents : {bytes, with_checksum(bytes), intact}) {
    const std::optional<std::string> value = entry.load_from(contents);
    if (value ? contents != with_checksum(pack_fields({key, *value})) : contents == intact) std::abort();
  }
  if (const auto fields = unpack_fields(bytes, 3)) {
    if (pack_fields({(*fields)[0], (*fields)[1], (*fields)[2]}) != bytes) std::abort();
  }
  read_usage(bytes, "k");
  read_usage(concat("Function properties for k\n", bytes), "k");
}

}  // namespace
}  // namespace warpweld

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  warpweld::load_as_each_layer({reinterpret_cast<const char*>(data), size});
  return 0;
}
