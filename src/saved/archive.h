// Named arrays in one file, in the layout of safetensors, with a checksum for each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "saved/checksum.h"

namespace warpweld::saved {

struct Entry {
  std::string dtype;  // As PyTorch spells it.
  std::vector<std::int64_t> shape;
  std::span<const std::byte> bytes;

  static Entry of_text(std::string_view text);
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }
};

using Entries = std::map<std::string, Entry, std::less<>>;
using Metadata = std::map<std::string, std::string, std::less<>>;

class Descriptor;

// Contents that are not as they should be throw a FormatError.
class Archive {
 public:
  // Maps the file. Writes to its memory stay in this process.
  static Archive open(const std::filesystem::path& path);
  Archive() = default;
  Archive(std::shared_ptr<const std::byte> memory, std::size_t bytes);
  Archive(Entries entries, Metadata metadata);  // One that is yet to be written. It borrows their bytes.

  const Metadata& metadata() const { return metadata_; }
  const std::shared_ptr<const std::byte>& memory() const { return memory_; }

  const Entry& peek(std::string_view name) const;                  // Touches none of its bytes.
  const Entry& read(std::string_view name) const;                  // Compares them with their checksum.
  void check(std::string_view name, const Checksum& found) const;  // For one who has read them in pieces.

  // A part of an entry, unchecked. It comes from the file if there is one, since faulting its pages in takes
  // longer.
  void copy(std::span<const std::byte> part, std::byte* to) const;

 private:
  std::shared_ptr<const std::byte> memory_;
  std::shared_ptr<const Descriptor> file_;  // That is mapped there, if any is.
  Metadata metadata_;
  Entries entries_;
  bool has_checksums_ = true;
};

// A file's contents. The arrays follow the header, and are the entries' own bytes.
struct Packed {
  std::string header;
  std::vector<std::span<const std::byte>> arrays;
};
Packed pack(const Entries& entries, Metadata metadata);

// Others see the old file or all of the new one, even if the process is killed or the machine stops.
void replace_file(const std::filesystem::path& path, const Packed& contents);

}  // namespace warpweld::saved
