// Tile kernels as JSON: the records that their authors wrote, before any pass.
#pragma once

#include <string>

#include "program/tile_contract.h"
#include "saved/json.h"

namespace warpweld::saved {

std::string encode_tile_kernel(const TileDefinition& definition);
TileDefinition decode_tile_kernel(const Json& json);

}  // namespace warpweld::saved
