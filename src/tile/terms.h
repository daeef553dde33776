// Makes terms. A misuse throws a UserError, which has no location: the caller knows that.
#pragma once

#include <functional>

#include "tile/ir.h"

namespace warpweld::tile {

// A number as source code has it: int32, or int64 if it needs that, or float32. A float that meets a float64
// keeps all its digits.
Term constant(Scalar value);
Term constant(Scalar value, DType dtype);

Term size(Expr value, DType dtype = DType::Int32);
Term host_scalar(int position, DType dtype);
Term read(VariableId id, DType dtype);
Term block_index(int axis);
Term thread_index(int axis);
Term load(BufferId id, const Buffer& buffer, std::vector<Term> indices);
Term cast(Term value, DType dtype);
Term reinterpret(Term value, DType dtype);
Term shuffle(Lane lane, Term value, Term which);  // All lanes of a warp must evaluate it together.

// Operands are converted to the widest of their dtypes, a float being wider than any integer. An operator of
// floats takes integers as float32. And, Or and Not of booleans are the logical operators.
Term apply(ScalarOp op, std::vector<Term> operands);

// The whole of a buffer.
Region whole(BufferId id, const Buffer& buffer);

// An integer or boolean term as an Expr. `other` answers for the parts that are no integer arithmetic on
// constants and Sizes; if it is absent, or has no answer, there is none.
using OtherTerms = std::function<std::optional<Expr>(const Term&)>;
std::optional<Expr> as_expr(const Term& term, const OtherTerms& other = {});

}  // namespace warpweld::tile
