// The norm of residual + dropout(x + bias), in one pass.
#define WITH_RESIDUAL
#include "norm.cu"
