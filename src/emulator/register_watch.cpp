#include "emulator/register_watch.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "base/text.h"
#include "emulator/instructions/lanewise.h"

namespace warpweld::emulator {
namespace {

class RegisterSet {
 public:
  RegisterSet(std::size_t registers, bool is_full) : words_(registers / 64 + 1, is_full ? ~u64{0} : 0) {}

  bool contains(u32 id) const { return (words_[id / 64] >> id % 64 & 1) != 0; }
  void set(u32 id, bool is_member) {
    words_[id / 64] = (words_[id / 64] & ~(u64{1} << id % 64)) | u64{is_member} << id % 64;
  }
  void clear() { std::ranges::fill(words_, 0); }

  // Returns whether it has grown.
  bool take_in(const RegisterSet& other) {
    u64 added = 0;
    for (std::size_t i = 0; i < words_.size(); ++i) {
      added |= other.words_[i] & ~words_[i];
      words_[i] |= other.words_[i];
    }
    return added != 0;
  }

 private:
  std::vector<u64> words_;
};

// A register starts as poison. Its twin is small in most lanes and large in some, so that most comparisons
// tell the two apart in some lane.
template <class W>
void run_start(Warp& warp, const Instruction& instruction) {
  const bool is_predicate = instruction.type == pred;
  for (u32 lane = 0; lane < warp_size; ++lane) {
    const W other = lane % 4 == 3 ? ~W{0} / 4 : lane / 4;
    warp.at<W>(instruction.operands[0])[lane] = is_predicate ? 1 : ~W{0};
    warp.at<W>(instruction.operands[1])[lane] = is_predicate ? 0 : other;
  }
}

// `mode` is how many bits count, and `immediate` an index into the kernel's complaints.
template <class W>
void run_comparison(Warp& warp, const Instruction& instruction) {
  const Lanes<W>&value = warp.at<W>(instruction.operands[0]), &twin = warp.at<W>(instruction.operands[1]);
  const W counted = ~W{0} >> (8 * sizeof(W) - instruction.mode);
  for (const int lane : LanesOf{warp.active}) {
    if (((value[lane] ^ twin[lane]) & counted) != 0)
      warp.fault(lane, warp.launch->kernel.complaints[instruction.immediate]);
  }
}

}  // namespace

void RegisterWatch::declare(Slot slot, std::string_view name, Type type) {
  watched_at_.resize(slot + 1, none);
  watched_at_[slot] = static_cast<u32>(watched_.size());
  watched_.push_back({slot, name, type});
}

void RegisterWatch::begin_passage(u32 first_instruction, Purpose purpose) {
  passages_.push_back({first_instruction, static_cast<u32>(mentions_.size()), purpose});
}

void RegisterWatch::note_read(Slot slot, Type type, bool is_address) {
  const u32 id = watched_at_[slot];
  const Purpose purpose = passages_.back().purpose;
  mentions_.push_back({.watched = id,
                       .matters = is_address || purpose == Purpose::Acts || purpose == Purpose::Stores,
                       .may_be_filler = !is_address && purpose == Purpose::Stores,
                       .bits = 8 * std::min(type.bytes(), watched_[id].type.bytes())});
}

void RegisterWatch::note_write(Slot slot) {
  mentions_.push_back({.watched = watched_at_[slot], .writes = true});
}

void RegisterWatch::instrument(Kernel& kernel, const std::function<Slot(Slot)>& twin_of) && {
  begin_passage(static_cast<u32>(kernel.instructions.size()), Purpose::Acts);  // Ends the last.
  excuse_fillers();
  find_doubtful_reads(kernel);
  if (choose_twins(twin_of)) rewrite(kernel);
}

std::span<RegisterWatch::Mention> RegisterWatch::mentions_of(std::size_t passage) {
  const u32 first = passages_[passage].first_mention;
  return std::span(mentions_).subspan(first, passages_[passage + 1].first_mention - first);
}

std::size_t RegisterWatch::passage_at(u64 instruction) const {
  return static_cast<std::size_t>(
      std::ranges::lower_bound(passages_, instruction, {}, &Passage::first_instruction) - passages_.begin());
}

// Where a later store overwrites part of a vector, NVRTC may fill that part with registers that no
// instruction writes.
void RegisterWatch::excuse_fillers() {
  RegisterSet written(watched_.size(), false);
  for (const Mention& mention : mentions_) {
    if (mention.writes) written.set(mention.watched, true);
  }
  for (Mention& mention : mentions_) {
    if (mention.may_be_filler && !written.contains(mention.watched)) mention.matters = false;
  }
}

// Follows every path, whether or not a thread can take it.
void RegisterWatch::find_doubtful_reads(const Kernel& kernel) {
  std::map<std::size_t, RegisterSet> at_labels;
  std::vector<u32> causes(watched_.size());
  std::iota(causes.begin(), causes.end(), 0);
  for (bool is_settled = false; !std::exchange(is_settled, true);) {
    RegisterSet doubtful(watched_.size(), true);
    for (std::size_t passage = 0; passage + 1 < passages_.size(); ++passage) {
      if (const auto label = at_labels.find(passage); label != at_labels.end())
        doubtful.take_in(label->second);
      u32 cause = none;
      for (Mention& mention : mentions_of(passage)) {
        if (!mention.writes && doubtful.contains(mention.watched))
          cause = mention.cause = causes[mention.watched];
      }
      const bool spreads = cause != none && passages_[passage].purpose == Purpose::Computes;
      for (const Mention& mention : mentions_of(passage)) {
        if (mention.writes) doubtful.set(mention.watched, spreads);
        if (mention.writes && spreads) causes[mention.watched] = cause;
      }
      for (u32 i = passages_[passage].first_instruction; i < passages_[passage + 1].first_instruction; ++i) {
        const Instruction& instruction = kernel.instructions[i];
        if (instruction.jumps()) {
          const std::size_t target = passage_at(instruction.immediate);
          const bool has_grown =
              at_labels.try_emplace(target, watched_.size(), false).first->second.take_in(doubtful);
          if (has_grown && target <= passage) is_settled = false;
        }
        if (instruction.flow == Flow::Jump || instruction.flow == Flow::Exit) doubtful.clear();
      }
    }
  }
}

bool RegisterWatch::runs_twice(std::size_t passage) {
  const auto is_doubtful = [](const Mention& mention) { return mention.cause != none; };
  const auto writes_twin = [&](const Mention& mention) {
    return mention.writes && watched_[mention.watched].twin != none;
  };
  return passages_[passage].purpose == Purpose::Computes &&
         std::ranges::any_of(mentions_of(passage), is_doubtful) &&
         std::ranges::any_of(mentions_of(passage), writes_twin);
}

// Only what leads to a read that matters gets a twin. Returns whether anything does.
bool RegisterWatch::choose_twins(const std::function<Slot(Slot)>& twin_of) {
  bool has_twins = false;
  for (bool is_settled = false; !std::exchange(is_settled, true);) {
    for (std::size_t passage = passages_.size() - 1; passage-- > 0;) {
      const bool is_repeated = runs_twice(passage);
      for (const Mention& mention : mentions_of(passage)) {
        Watched& watched = watched_[mention.watched];
        const bool needs_twin =
            mention.writes ? is_repeated : mention.cause != none && (is_repeated || mention.matters);
        if (!needs_twin || watched.twin != none) continue;
        watched.twin = twin_of(watched.slot);
        has_twins = true;
        is_settled = false;
      }
    }
  }
  return has_twins;
}

void RegisterWatch::rewrite(Kernel& kernel) {
  std::vector<Instruction> instructions = std::exchange(kernel.instructions, {});
  const std::vector<Origin> origins = std::exchange(kernel.origins, {});
  const auto emit = [&](Instruction instruction, u32 place) {
    kernel.instructions.push_back(std::move(instruction));
    kernel.origins.push_back(origins[place]);
  };
  const auto twin_or_itself = [&](Slot slot) {
    const u32 id = slot < watched_at_.size() ? watched_at_[slot] : none;
    return id != none && watched_[id].twin != none ? watched_[id].twin : slot;
  };
  const auto compare = [&](const Mention& read, u32 place) {
    const Watched& watched = watched_[read.watched];
    emit({.run = watched.type.is_wide() ? run_comparison<u64> : run_comparison<u32>,
          .operands = {watched.slot, watched.twin},
          .mode = static_cast<u16>(read.bits),
          .immediate = kernel.complaints.size()},
         place);
    kernel.complaints.push_back(concat("unwritten register: ", watched.name,
                                       " holds what a register that nothing wrote has left, probably ",
                                       watched_[read.cause].name));
  };

  for (const auto& [slot, name, type, twin] : watched_) {
    if (twin != none)
      emit({.run = type.is_wide() ? run_start<u64> : run_start<u32>, .operands = {slot, twin}, .type = type},
           0);
  }
  std::vector<std::size_t> new_starts;
  for (std::size_t passage = 0; passage + 1 < passages_.size(); ++passage) {
    new_starts.push_back(kernel.instructions.size());
    const u32 first = passages_[passage].first_instruction, end = passages_[passage + 1].first_instruction;
    const bool is_repeated = runs_twice(passage);
    for (const Mention& mention : mentions_of(passage)) {
      if (mention.matters && mention.cause != none) compare(mention, first);
    }
    for (u32 i = first; is_repeated && i < end; ++i) {
      Instruction second = instructions[i];
      for (Slot& operand : second.operands) operand = twin_or_itself(operand);
      emit(std::move(second), i);
    }
    for (u32 i = first; i < end; ++i) emit(std::move(instructions[i]), i);
    for (const Mention& mention : mentions_of(passage)) {
      const auto& [slot, name, type, twin] = watched_[mention.watched];
      if (mention.writes && twin != none && !is_repeated)
        emit({.run = on_bits<1>(type, [](auto x) { return x; }).run, .operands = {twin, slot}}, first);
    }
  }
  for (Instruction& instruction : kernel.instructions) {
    if (instruction.jumps()) instruction.immediate = new_starts[passage_at(instruction.immediate)];
  }
}

}  // namespace warpweld::emulator
