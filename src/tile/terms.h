// Makes terms, and answers questions about them. A misuse throws a UserError, which has no location.
#pragma once

#include <functional>

#include "tile/ir.h"

namespace warpweld::tile {

// A number as source code has it: int32, or int64 if it needs that, or float32. A float that meets a float64
// keeps all its digits.
Term constant(Scalar value);
Term constant(Scalar value, DType dtype);
inline Term integer(std::int64_t value) { return constant(value); }
inline Term boolean(bool value) { return constant(std::int64_t{value ? 1 : 0}, DType::Bool); }
inline Term zero(DType dtype) { return constant(std::int64_t{0}, dtype); }

Term size(Expr value, DType dtype = DType::Int32);
Term host_scalar(int position, DType dtype);
Term read(VariableId id, DType dtype);
Term block_index(int axis);
Term thread_index(int axis);
Term load(BufferId id, const Buffer& buffer, std::vector<Term> indices);
Term cast(Term value, DType dtype);
Term reinterpret(Term value, DType dtype);
Term shuffle(Lane lane, Term value, Term which);  // All lanes of a warp must evaluate it together.

// The narrowest dtype that holds the values of both, a float being wider than any integer. An 8-bit float
// counts as float32 beside any other dtype.
DType promoted(DType a, DType b);

// Operands are promoted. An operator of floats takes integers as float32, and all but Where take 8-bit floats
// so. And, Or and Not of booleans are the logical operators.
Term apply(ScalarOp op, std::vector<Term> operands);

ScalarOp operator_of(Combiner combiner, bool skips_nan);  // Magnitudes are the caller's to take.

// The whole of a buffer.
Region whole(BufferId id, const Buffer& buffer);

inline BufferId buffer_of(const Term& load) { return static_cast<BufferId>(load->id); }
inline VariableId variable_of(const Term& read) { return static_cast<VariableId>(read->id); }

std::optional<std::int64_t> fixed_value(const Term& term);  // Of an integer or boolean Constant.
bool same(const Term& a, const Term& b);
bool any_part(const Term& term, const std::function<bool(const Term&)>& holds);  // The term is a part too.
bool has_part(const Term& term, TermKind kind);
bool reads(const Term& term, VariableId variable);
bool is_lazy(const Term& term);  // Its first operand decides whether the others are evaluated.

Term with_operands(const Term& term, std::vector<Term> operands);  // Of the dtypes that its own have.

// Rebuilds a term from its leaves up, with what `change` makes of each part.
using TermChange = std::function<Term(const Term&)>;
Term transform(const Term& term, const TermChange& change);

// An integer or boolean term as an Expr. `other` answers for the parts that are no integer arithmetic on
// constants and Sizes; if it is absent, or has no answer, there is none.
using OtherTerms = std::function<std::optional<Expr>(const Term&)>;
std::optional<Expr> as_expr(const Term& term, const OtherTerms& other = {});

// A Role::Datum whose id is the term's place in `known`, where it is added if it is new.
Expr datum_for(const Term& term, std::vector<Term>& known);

}  // namespace warpweld::tile
