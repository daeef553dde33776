// Lays out variables, resolves names and inlines calls.
#include "emulator/code.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <unordered_map>

#include "base/text.h"
#include "emulator/decoder.h"
#include "emulator/emulator.h"

namespace warpweld::emulator {
namespace {

using syntax::Function;
using syntax::Statement;
using syntax::Variable;

constexpr u64 most_bytes = 64 << 20;  // Of all the variables in one state space.

// Returns the variable's offset, and moves `end` past it.
u32 allocate(u32& end, const Variable& variable) {
  const u64 offset = round_up<u64>(end, variable.alignment);
  if (offset + variable.bytes > most_bytes)
    throw Fault(concat("the emulator has no room for '", variable.name, "'"));
  end = static_cast<u32>(offset + variable.bytes);
  return static_cast<u32>(offset);
}

const Datum* find_datum(const Code& code, std::string_view name) {
  const auto found = std::ranges::find(code.data, name, &Datum::name);
  return found == code.data.end() ? nullptr : &*found;
}

u64 initial_bits(const Code& code, const syntax::Operand& value, Type type) {
  if (value.name.empty()) return bits_as(value, type);
  const Datum* datum = find_datum(code, value.name);
  if (!datum) throw Fault(concat("the emulator cannot take the address of '", value.name, "'"));
  return datum->address + value.bits + (value.kind == syntax::Operand::Generic ? window_of(datum->space) : 0);
}

void lay_out_data(const syntax::File& file, Code& code) {
  constexpr u32 host_alignment = 256;
  u32 global_bytes = 0, constant_bytes = 0;
  for (const Variable& variable : file.variables) {
    if (variable.space == Space::Shared) continue;
    if (find_datum(code, variable.name)) throw Fault(concat("the PTX defines '", variable.name, "' twice"));
    u32& end = variable.space == Space::Global ? global_bytes : constant_bytes;
    code.data.push_back({variable.name, variable.space, allocate(end, variable), variable.bytes});
  }
  code.constant_memory.resize(constant_bytes);
  code.global_memory.resize(global_bytes + host_alignment);
  const u64 global_start = round_up<u64>(reinterpret_cast<u64>(code.global_memory.data()), host_alignment);
  for (Datum& datum : code.data) datum.address += datum.space == Space::Global ? global_start : 0;

  for (const Variable& variable : file.variables) {
    if (variable.space == Space::Shared) continue;
    const u64 address = find_datum(code, variable.name)->address;
    std::byte* next = variable.space == Space::Global ? reinterpret_cast<std::byte*>(address)
                                                      : code.constant_memory.data() + address;
    for (const syntax::Operand& value : variable.initial) {
      const u64 bits = initial_bits(code, value, variable.type);
      std::memcpy(next, &bits, variable.type.bytes());
      next += variable.type.bytes();
    }
  }
}

class KernelBuilder final : public Surroundings {
 public:
  KernelBuilder(const syntax::File& file, const Code& code, Kernel& kernel)
      : file_(file),
        code_(code),
        kernel_(kernel),
        assembler_(kernel),
        carry_(assembler_.named_register("the carry flag", pred)) {}

  void build(const Function& entry) {
    kernel_.name = entry.name;
    kernel_.limits = entry.limits;
    Scope& scope = calls_.emplace_back(Call{&entry}).scopes.emplace_back();
    for (const Variable& parameter : entry.parameters) {
      const u32 offset = allocate(kernel_.parameter_bytes, parameter);
      kernel_.parameters.push_back({offset, parameter.bytes});
      scope.symbols[parameter.name] = {Symbol::Memory, Space::Parameter, offset};
    }
    decode_scope(entry.body);
    assembler_.finish();
    kernel_.dynamic_shared_start = round_up(kernel_.dynamic_shared_start, dynamic_alignment_);
    kernel_.local_bytes = round_up<u32>(kernel_.local_bytes, vector_bytes);
  }

  const Symbol* find(std::string_view name) override {
    const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    std::deque<Scope>& scopes = calls_.back().scopes;
    for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope) {
      if (const auto found = scope->symbols.find(name); found != scope->symbols.end()) return &found->second;
      if (const auto family = scope->families.find(stem); family != scope->families.end() && stem != name) {
        return &(scope->symbols[name] = new_register(name, family->second));
      }
    }
    return find_in_file(name);
  }

  Slot carry() override { return carry_; }
  std::optional<Label> return_label() const override { return calls_.back().return_label; }

  bool inline_call(std::string_view name, std::span<const Symbol> results,
                   std::span<const Symbol> arguments) override {
    const auto callee = std::ranges::find(file_.functions, name, &Function::name);
    if (callee == file_.functions.end()) return false;
    if (std::ranges::find(calls_, &*callee, &Call::function) != calls_.end()) {
      throw Fault(concat("the emulator cannot run '", name, "', which is recursive"));
    }
    if (results.size() != callee->results.size() || arguments.size() != callee->parameters.size()) {
      throw Fault(concat("a call of '", name, "' does not match its parameters"));
    }
    const Label end = assembler_.new_label();
    Scope& scope = calls_.emplace_back(Call{&*callee, end}).scopes.emplace_back();
    for (std::size_t i = 0; i < results.size(); ++i) scope.symbols[callee->results[i].name] = results[i];
    for (std::size_t i = 0; i < arguments.size(); ++i)
      scope.symbols[callee->parameters[i].name] = arguments[i];
    decode_scope(callee->body);
    assembler_.place(end);
    calls_.pop_back();
    return true;
  }

 private:
  struct Scope {
    std::unordered_map<std::string_view, Symbol> symbols;
    std::unordered_map<std::string_view, Type> families;  // Of numbered registers, made on first use.
  };

  struct Call {
    const Function* function;
    std::optional<Label> return_label;
    std::deque<Scope> scopes;
  };

  Symbol new_register(std::string_view name, Type type) {
    return {.value = assembler_.named_register(name, type), .type = type};
  }

  // Shared variables take room only in the kernels that use them.
  const Symbol& shared_symbol(const Variable& variable) {
    const auto [entry, is_new] = shared_.try_emplace(&variable, Symbol{Symbol::DynamicShared, Space::Shared});
    if (variable.external) {
      dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
    } else if (is_new) {
      entry->second = {Symbol::Memory, Space::Shared, allocate(kernel_.dynamic_shared_start, variable)};
    }
    return entry->second;
  }

  const Symbol* find_in_file(std::string_view name) {
    if (const Datum* datum = find_datum(code_, name)) {
      return &(data_[name] = {Symbol::Memory, datum->space, datum->address});
    }
    const auto variable = std::ranges::find(file_.variables, name, &Variable::name);
    return variable == file_.variables.end() ? nullptr : &shared_symbol(*variable);
  }

  void declare(const Variable& variable, Scope& scope) {
    if (variable.numbered) {
      scope.families[variable.name] = variable.type;
    } else if (variable.space == Space::Register) {
      scope.symbols[variable.name] = new_register(variable.name, variable.type);
    } else if (variable.space == Space::Shared) {
      scope.symbols[variable.name] = shared_symbol(variable);
    } else if (variable.space == Space::Local || variable.space == Space::Parameter) {
      scope.symbols[variable.name] = {Symbol::Memory, Space::Local, allocate(stack_top_, variable)};
      kernel_.local_bytes = std::max(kernel_.local_bytes, stack_top_);
    } else {
      throw Fault(concat("the emulator cannot place '", variable.name, "' inside a function"));
    }
  }

  void decode_scope(const std::vector<Statement>& body) {
    const u32 outer_stack_top = stack_top_;
    Scope& scope = calls_.back().scopes.emplace_back();
    for (const Statement& statement : body) {
      if (statement.kind != Statement::Label) continue;
      scope.symbols[statement.name] = {.kind = Symbol::Target,
                                       .value = static_cast<u32>(assembler_.new_label()),
                                       .targets = statement.operands};
    }
    for (const Statement& statement : body) {
      switch (statement.kind) {
        case Statement::Instruction: Decoder(statement, assembler_, *this).decode(); break;
        case Statement::Label:
          assembler_.place(static_cast<Label>(scope.symbols[statement.name].value));
          break;
        case Statement::Scope: decode_scope(statement.body); break;
        case Statement::Declaration:
          for (const Variable& variable : statement.variables) declare(variable, scope);
      }
    }
    calls_.back().scopes.pop_back();
    stack_top_ = outer_stack_top;
  }

  const syntax::File& file_;
  const Code& code_;
  Kernel& kernel_;
  Assembler assembler_;
  Slot carry_;
  std::deque<Call> calls_;
  std::unordered_map<const Variable*, Symbol> shared_;
  std::unordered_map<std::string_view, Symbol> data_;
  u32 stack_top_ = 0;
  u32 dynamic_alignment_ = 1;
};

std::string describe(const Code& code, syntax::SourceLine place) {
  const auto file = code.source_files.find(place.file);
  const std::string_view path = file == code.source_files.end() ? "source" : file->second;
  return concat(path.substr(path.rfind('/') + 1), ":", place.line);
}

}  // namespace

void decode(Code& code) {
  const syntax::File file = syntax::parse(code.text);
  code.source_files = file.source_files;
  lay_out_data(file, code);
  for (const Function& function : file.functions) {
    if (function.is_kernel) KernelBuilder(file, code, code.kernels.emplace_back()).build(function);
  }
}

std::string describe(const Code& code, const Origin& origin) {
  const auto& [ptx_line, innermost, outermost] = origin.position;
  std::string text;
  if (outermost.line != 0) text += describe(code, outermost) + ", ";
  if (innermost.line != 0 && innermost != outermost) text += "in " + describe(code, innermost) + ", ";
  return concat(text, origin.opcode, " on line ", ptx_line, " of the PTX");
}

}  // namespace warpweld::emulator
