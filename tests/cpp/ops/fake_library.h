// Stands in for libinfiniops, and describes what it receives.
#ifndef TESTS_OPS_FAKE_LIBRARY_H_
#define TESTS_OPS_FAKE_LIBRARY_H_

#include <infini/ops_c.h>

#include <string>

namespace fake {

// As in "call add(t1, t2, 0.5f, t3) slot=0 stream=7 untraced". A tensor shows its address.
extern std::string last_call;
// As in "dtype=2:32:1 device=1:0 shape=[2, 3] strides=[3, 1]".
extern std::string last_tensor;
// What each function but `infini_ops_find` returns.
extern InfiniOpsStatus status;
extern int finds, frees;
// Counts the program's uses of `operator new`, but not the fake's own.
extern int allocations;

}  // namespace fake

#endif
