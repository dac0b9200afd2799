// The matmul where a or b is half zeros: around a ReLU or dropout, or as one-hot columns.
#pragma once

#include "kernels/gemm.h"

namespace ortdata {

template <class T>
Int sparse_workspace(Int m, Int n, Int k);

// As `multiply`, to which it leaves those with few zeros or no `depth`. It needs the larger of
// their workspaces.
template <class T>
void multiply_skipping_zeros(const Matmul<T>& matmul, T* workspace);

}  // namespace ortdata
