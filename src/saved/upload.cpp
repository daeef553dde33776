#include "saved/upload.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/text.h"
#include "runtime/parallel.h"
#include "saved/json.h"

namespace warpweld::saved {
namespace {

// One core reads a file at a few GB/s, far less than the bus takes.
constexpr std::size_t most_threads = 8;
constexpr std::size_t piece_bytes = 2 << 20;  // It stays in a core's cache from the copy to the checksum.

struct Piece {
  std::size_t upload;
  std::span<const std::byte> from;
  std::byte* to;
  Checksum checksum = {};
};

std::vector<Piece> cut(const Archive& archive, std::span<const Upload> uploads) {
  std::vector<Piece> pieces;
  for (std::size_t i = 0; i < uploads.size(); ++i) {
    const auto& [entry, to] = uploads[i];
    const std::span<const std::byte> from = archive.peek(entry).bytes;
    if (from.size() != to.size())
      throw FormatError(concat(json_string(entry), " has another length than its weight"));
    for (std::size_t at = 0; at < from.size(); at += piece_bytes)
      pieces.push_back({i, from.subspan(at, std::min(piece_bytes, from.size() - at)), &to[at]});
  }
  return pieces;
}

}  // namespace

void upload(const Archive& archive, std::span<const Upload> uploads, Executor& executor, Stream stream) {
  if (uploads.empty()) return;
  std::vector<Piece> pieces = cut(archive, uploads);
  std::size_t bytes = 0;
  for (const Upload& each : uploads) bytes += each.to.size();
  const std::size_t threads = std::clamp<std::size_t>(bytes / piece_bytes, 1, most_threads);
  const std::shared_ptr<std::byte[]> pinned = executor.allocate_pinned(threads * piece_bytes);

  // Only waits. To the other threads, `cudaStreamPerThread` is not the stream that allocated the places.
  executor.upload({}, nullptr, stream);

  std::atomic<std::size_t> next = 0;
  for_each_in_parallel(threads, static_cast<int>(threads), [&](std::size_t thread) {
    for (std::size_t i = next++; i < pieces.size(); i = next++) {
      Piece& piece = pieces[i];
      const std::span<std::byte> staged(pinned.get() + thread * piece_bytes, piece.from.size());
      archive.copy(piece.from, staged.data());
      piece.checksum = Checksum(staged);
      executor.upload(staged, piece.to, stream);
    }
  });

  std::vector<Checksum> checksums(uploads.size());
  for (const Piece& piece : pieces) checksums[piece.upload].append(piece.checksum);
  for (std::size_t i = 0; i < uploads.size(); ++i) archive.check(uploads[i].entry, checksums[i]);
}

}  // namespace warpweld::saved
