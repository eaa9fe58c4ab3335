// The block in plain loops and double precision, with nothing of InfiniOps.
#ifndef EXAMPLE_REFERENCE_H_
#define EXAMPLE_REFERENCE_H_

#include <vector>

#include "model.h"

// `input` and the result are `[kTokens, kHidden]`.
std::vector<double> ReferenceBlock(const Weights& weights, const std::vector<float>& input);

#endif
