#include "saved/archive.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <random>

#include "saved/forms.h"

namespace warpweld::saved {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::size_t length_bytes = sizeof(std::uint64_t);
constexpr std::size_t longest_header = 100'000'000;  // As safetensors has it.
constexpr std::size_t alignment = 256;
constexpr std::string_view metadata_key = "__metadata__";

struct Element {
  std::string_view dtype;
  std::string_view code;  // In safetensors.
  int bytes;
};

constexpr Element elements[] = {
    {"bool", "BOOL", 1},
    {"uint8", "U8", 1},
    {"int8", "I8", 1},
    {"uint16", "U16", 2},
    {"int16", "I16", 2},
    {"uint32", "U32", 4},
    {"int32", "I32", 4},
    {"uint64", "U64", 8},
    {"int64", "I64", 8},
    {"float8_e4m3fn", "F8_E4M3", 1},
    {"float8_e5m2", "F8_E5M2", 1},
    {"float8_e8m0fnu", "F8_E8M0", 1},
    {"float16", "F16", 2},
    {"bfloat16", "BF16", 2},
    {"float32", "F32", 4},
    {"float64", "F64", 8},
    {"complex64", "C64", 8},
};
static_assert(std::ranges::all_of(dtype_table,
                                  [](const DTypeTraits& row) {
                                    return std::ranges::count(elements, row.name, &Element::dtype) == 1;
                                  }),
              "saved models need a code for each dtype");

std::string checksum_key(std::string_view name) { return concat("checksum/", name); }

Entry entry_of(const Json& json, std::span<const std::byte> data) {
  const Json code = json["dtype"];
  const auto* element = std::ranges::find(elements, code.text(), &Element::code);
  if (element == std::end(elements)) code.fail_as_unknown(code.text());
  const auto shape = decoded<std::vector<std::int64_t>>(json["shape"]);
  const auto [begin, end] = decoded<std::array<std::size_t, 2>>(json["data_offsets"]);

  std::size_t bytes = element->bytes;
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) json.fail("has an impossible shape");
  }
  if (begin > end || end - begin != bytes) json.fail("has another length than its shape needs");
  if (end > data.size())
    throw FormatError("it ends before its contents do, as a copy that was cut short would");
  return {std::string(element->dtype), shape, data.subspan(begin, bytes)};
}

[[noreturn]] void fail(std::string_view action, const std::filesystem::path& path, int error) {
  throw UserError(concat("cannot ", action, " ", path.native(), ": ", std::strerror(error), "."));
}

bool write_all(int file, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    bytes = bytes.subspan(std::max<ssize_t>(written, 0));
  }
  return true;
}

}  // namespace

class Descriptor {
 public:
  explicit Descriptor(int number) : number(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
  const int number;
};

Entry Entry::of_text(std::string_view text) {
  return {"uint8", {std::ssize(text)}, std::as_bytes(std::span(text))};
}

Archive Archive::open(const std::filesystem::path& path) {
  const auto file = std::make_shared<Descriptor>(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file->number < 0 || fstat(file->number, &status) != 0) fail("read", path, errno);
  if (!S_ISREG(status.st_mode)) throw UserError(concat("cannot read ", path.native(), ": it is not a file."));
  const auto bytes = static_cast<std::size_t>(status.st_size);
  if (bytes == 0) return {nullptr, 0};
  void* const start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file->number, 0);
  if (start == MAP_FAILED) fail("map", path, errno);
  Archive archive({static_cast<const std::byte*>(start), [=](const std::byte*) { munmap(start, bytes); }},
                  bytes);
  archive.file_ = file;
  return archive;
}

Archive::Archive(std::shared_ptr<const std::byte> memory, std::size_t bytes) : memory_(std::move(memory)) {
  const std::span<const std::byte> all(memory_.get(), bytes);
  std::uint64_t length = 0;
  if (bytes > length_bytes) std::memcpy(&length, all.data(), length_bytes);
  if (length == 0 || length > longest_header || all[length_bytes] != std::byte{'{'})
    throw FormatError("it does not start as one does");
  if (length > bytes - length_bytes)
    throw FormatError("it ends within its header, as a copy that was cut short would");

  const Json header = Json::parse(Entry{.bytes = all.subspan(length_bytes, length)}.text(), "its header");
  for (const std::string_view name : header.keys()) {
    const Json member = header[name];
    if (name != metadata_key) {
      entries_.emplace(name, entry_of(member, all.subspan(length_bytes + length)));
      continue;
    }
    for (const std::string_view key : member.keys()) metadata_.emplace(key, member[key].text());
  }
}

Archive::Archive(Entries entries, Metadata metadata)
    : metadata_(std::move(metadata)), entries_(std::move(entries)), has_checksums_(false) {}

const Entry& Archive::peek(std::string_view name) const {
  const auto entry = entries_.find(name);
  if (entry == entries_.end()) throw FormatError(concat("it lacks ", json_string(name)));
  return entry->second;
}

const Entry& Archive::read(std::string_view name) const {
  const Entry& entry = peek(name);
  if (has_checksums_) check(name, Checksum(entry.bytes));
  return entry;
}

void Archive::check(std::string_view name, const Checksum& found) const {
  const auto expected = metadata_.find(checksum_key(name));
  if (expected == metadata_.end() || expected->second != found.text())
    throw FormatError(concat(json_string(name), " is damaged: it does not match its checksum"));
}

void Archive::copy(std::span<const std::byte> part, std::byte* to) const {
  if (!file_) {
    std::ranges::copy(part, to);
    return;
  }
  while (!part.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(file_->number, to, part.size(), part.data() - memory_.get()));
    if (count <= 0)
      throw FormatError(count == 0 ? "it was cut short while it was read"
                                   : concat("reading it failed: ", std::strerror(errno)));
    part = part.subspan(count);
    to += count;
  }
}

Packed pack(const Entries& entries, Metadata metadata) {
  // The layout allows no gaps. In this order, each array starts on as round an address as its length is.
  std::vector<const Entries::value_type*> ordered;
  for (const auto& named : entries) ordered.push_back(&named);
  std::ranges::stable_sort(ordered, std::greater(), [](const Entries::value_type* named) {
    return std::countr_zero(named->second.bytes.size() | alignment);
  });

  Packed packed;
  std::string members;
  std::size_t offset = 0;
  for (const Entries::value_type* named : ordered) {
    const auto& [name, entry] = *named;
    const auto* element = std::ranges::find(elements, entry.dtype, &Element::dtype);
    if (element == std::end(elements))
      throw UserError(concat("'", name, "' is ", entry.dtype, ", which a saved model cannot hold."));
    members +=
        concat(",", json_string(name), R"(:{"dtype":)", json_string(element->code), R"(,"shape":)",
               encode(entry.shape), R"(,"data_offsets":[)", offset, ",", offset + entry.bytes.size(), "]}");
    offset += entry.bytes.size();
    metadata[checksum_key(name)] = Checksum(entry.bytes).text();
    packed.arrays.push_back(entry.bytes);
  }
  const auto member = [](const auto& pair) {
    return json_string(pair.first) + ":" + json_string(pair.second);
  };
  packed.header = concat(std::string(length_bytes, ' '), "{", json_string(metadata_key), ":{",
                         join(metadata, ",", member), "}", members, "}");
  packed.header.resize((packed.header.size() + alignment - 1) / alignment * alignment, ' ');
  const std::uint64_t length = packed.header.size() - length_bytes;
  std::memcpy(packed.header.data(), &length, length_bytes);
  return packed;
}

void replace_file(const std::filesystem::path& path, const Packed& contents) {
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode))
    throw UserError(concat("cannot write ", path.native(), ": it exists, and is not a file."));
  const std::filesystem::path target = exists ? std::filesystem::canonical(path) : path;  // A link stays one.
  const std::string draft = concat(target.native(), ".", std::random_device()(), ".partial");

  const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file.number < 0) fail("write", path, errno);
  if (exists) fchmod(file.number, old.st_mode & 0777);
  const auto is_written = [&](std::span<const std::byte> bytes) { return write_all(file.number, bytes); };
  if (is_written(Entry::of_text(contents.header).bytes) && std::ranges::all_of(contents.arrays, is_written) &&
      fsync(file.number) == 0 && rename(draft.c_str(), target.c_str()) == 0)
    return;
  const int error = errno;
  unlink(draft.c_str());
  fail("write", path, error);
}

}  // namespace warpweld::saved
