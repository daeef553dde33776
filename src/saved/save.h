#pragma once

#include <filesystem>
#include <string>

#include "runtime/settings.h"
#include "saved/archive.h"

namespace warpweld::saved {

// `entries` are all of a model's but the kernels, which this compiles for the manifest's examples.
void save_model(const std::filesystem::path& path, Entries entries, const std::string& release,
                const Settings& settings);

}  // namespace warpweld::saved
