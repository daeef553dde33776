// warpweld::Model, on the model that tests/python/saved_models.py describes.
#include <cmath>

#include "mock_driver.h"
#include "runtime/fixtures.h"
#include "saved/entry_names.h"
#include "saved/model_file.h"
#include "saved/save.h"
#include "warpweld/warpweld.h"

namespace warpweld {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Field;
using enum DType;

const std::filesystem::path kept = KEPT_MODELS "/format_1.ww";

class SavedModel : public testing::Test {
 protected:
  // The same model with today's kernels, and with changes to the text of its graph or its manifest.
  std::filesystem::path saved_again(const std::map<std::string, std::string>& changes) const {
    const saved::ModelFile file(kept);
    saved::Entries entries = {{saved::tile_entry(0), file.read(saved::tile_entry(0))}};
    for (const saved::Weight& weight : file.manifest().weights)
      entries[weight.names[0]] = file.read(weight.names[0]);
    std::map<std::string_view, std::string> texts;
    for (const std::string_view name : {saved::graph_entry, saved::manifest_entry}) {
      std::string& text = texts[name] = file.read(name).text();
      for (const auto& [from, to] : changes) {
        if (const auto at = text.find(from); at != std::string::npos) text.replace(at, from.size(), to);
      }
      entries[std::string(name)] = saved::Entry::of_text(text);
    }
    saved::save_model(folder.path() + "/model.ww", entries, "0", runtime.settings());
    return folder.path() + "/model.ww";
  }

  static Tensor tensor(const std::vector<std::int64_t>& numbers) {
    return {numbers.data(), Int64, {std::ssize(numbers)}};
  }

  TemporaryDirectory folder;
  Runtime runtime{settings_with_cache(cache.path())};
  const std::vector<std::int64_t> tokens = {4, 0, 4}, positions = {0, 1, 2};

 private:
  static inline const TemporaryDirectory cache;
};

TEST_F(SavedModel, RunsItsTileKernelAndUpdatesItsBuffers) {
  const Model model = Model::load(runtime, kept, on_emulator());
  EXPECT_THAT(model.input_names(), ElementsAre("tokens", "positions"));
  model({tensor(tokens), tensor(positions)});
  const std::vector<Array> results = model({tensor(tokens), tensor(positions)});

  ASSERT_THAT(results[0].sizes, ElementsAre(3, 8));
  double total = 0;
  for (const float logarithm : results[0].download<float>()) total += std::exp(logarithm);
  EXPECT_NEAR(total, 3, 1e-5);
  EXPECT_THAT(results[1].download<float>(), ElementsAre(3.5, 3.5, 3.5, 3.5, 4.5, 4.5, 4.5, 4.5));
  EXPECT_THAT(model.weights().at("calls").download<std::int64_t>(), ElementsAre(2));
}

TEST_F(SavedModel, UsesTheCallersWeightUnderAllItsNames) {
  const std::vector<float> zeros(128);
  const Model model =
      Model::load(runtime, kept, on_emulator(), {{"head.weight", {zeros.data(), Float32, {8, 16}}}});
  EXPECT_EQ(model.weights().at("embedding.weight").data, zeros.data());
  EXPECT_THAT(model({tensor(tokens), tensor(positions)})[0].download<float>(),
              Each(testing::FloatNear(-std::log(8.0F), 1e-6)));

  const auto load_with = [&](const std::string& name) {
    return
        [&, name] { Model::load(runtime, kept, on_emulator(), {{name, {zeros.data(), Float32, {16, 8}}}}); };
  };
  EXPECT_THAT(load_with("tail"), throws_with<UserError>("no weight named 'tail'"));
  EXPECT_THAT(load_with("cache"), throws_with<UserError>("'cache' is float32[8, 16]"));
}

TEST_F(SavedModel, RefusesInputsThatDoNotSuitIt) {
  const Model model = Model::load(runtime, kept, on_emulator());
  const auto calling = [&](const std::vector<Model::Input>& inputs) {
    return [&, inputs] { model(inputs); };
  };
  const std::vector<std::int64_t> nine(9);
  EXPECT_THAT(calling({tensor(tokens)}), throws_with<UserError>("takes 2 inputs (tokens, positions)"));
  EXPECT_THAT(calling({tensor(tokens), 3}), throws_with<UserError>("'positions' must be a tensor"));
  EXPECT_THAT(calling({tensor(nine), tensor(nine)}), throws_with<UserError>("shape[0] <= 8"));
  EXPECT_THAT(calling({tensor(tokens), tensor(nine)}), throws_with<UserError>("int64[9]"));
  EXPECT_THAT(calling({Tensor{nine.data(), Int64}, tensor(tokens)}), throws_with<UserError>("axes"));
  EXPECT_EQ(runtime.counters().launches, 0);
}

TEST_F(SavedModel, NamesTheOperatorsThatNeedPyTorch) {
  const auto path =
      saved_again({{R"("needs_pytorch": [])", R"("needs_pytorch": ["aten.convolution.default"])"}});
  EXPECT_THAT([&] { Model::load(runtime, path, on_emulator()); },
              throws_with<UserError>("only in Python", "aten.convolution.default"));
}

TEST_F(SavedModel, LaunchesOnAGpuWithoutNvrtcAndFreesAllItsMemory) {
  // cuBLASLt would not take the mock's stream.
  const auto path = saved_again({{R"("allows_tf32":false)", R"("allows_tf32":true)"}, {"auto", "generated"}});
  mock::DriverState& driver = mock::driver() = {};
  Settings settings = settings_with_cache();
  settings.driver_path = mock::driver_path();
  settings.nvrtc_path = folder.path() + "/missing.so";
  Runtime bare(settings);
  {
    const Model model = Model::load(bare, path, on_gpu());
    EXPECT_EQ(model.weights().at("cache").download<float>(),
              Model::load(runtime, path, on_emulator()).weights().at("cache").download<float>());
    const Array input = Array::upload(bare, on_gpu(), tensor(tokens));
    const int waits = driver.waits;
    const std::vector<Array> results = model({input, input}, &driver);
    EXPECT_GT(driver.launches.size(), 4U);
    EXPECT_THAT(driver.launches, Each(Field(&mock::Launch::stream, &driver)));
    EXPECT_EQ(driver.waits, waits);
  }
  EXPECT_EQ(driver.live_allocations, 0);

  driver.capability_major = 8;
  const Model elsewhere = Model::load(bare, path, on_gpu(1));
  EXPECT_THAT([&] { elsewhere({tensor(tokens), tensor(positions)}); }, throws_with<SystemError>("NVRTC"));
}

TEST_F(SavedModel, AnArrayComesBackInRowMajorOrder) {
  const std::vector<std::int32_t> numbers = {0, 1, 2, 3, 4, 5};
  const Array turned = Array::upload(runtime, on_emulator(), {numbers.data(), Int32, {3, 2}, {1, 3}});
  EXPECT_THAT(turned.download<std::int32_t>(), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT([&] { turned.download<double>(); }, throws_with<UserError>("4 bytes, not 8"));
}

}  // namespace
}  // namespace warpweld
