// Continues a prompt greedily with a language model that save_language_model.py wrote, and prints the new
// tokens.
//
//     generate gpu|emulator model.ww COUNT TOKEN...
#include <warpweld/warpweld.h>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

namespace ww = warpweld;

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 4 || (words[0] != "gpu" && words[0] != "emulator")) {
    std::cerr << "usage: generate gpu|emulator model.ww COUNT TOKEN...\n";
    return 2;
  }
  std::vector<std::int64_t> tokens;
  for (std::size_t i = 3; i < words.size(); ++i) tokens.push_back(std::stoll(words[i]));

  ww::Runtime runtime;
  const ww::Place place = words[0] == "gpu" ? ww::on_gpu() : ww::on_emulator();
  const ww::Model model = ww::Model::load(runtime, words[1], place);
  const auto upload = [&](const std::vector<std::int64_t>& numbers) {
    return ww::Array::upload(runtime, place, {numbers.data(), ww::DType::Int64, {std::ssize(numbers)}});
  };

  std::int64_t seen = 0;
  for (int left = std::stoi(words[2]); left > 0; --left) {
    std::vector<std::int64_t> positions(tokens.size());
    std::iota(positions.begin(), positions.end(), seen);
    seen += std::ssize(tokens);

    const std::vector<float> scores = model({upload(tokens), upload(positions)}).front().download<float>();
    tokens = {std::ranges::max_element(scores) - scores.begin()};
    std::cout << tokens.front() << (left > 1 ? ' ' : '\n') << std::flush;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
