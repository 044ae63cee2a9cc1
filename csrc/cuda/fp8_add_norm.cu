// The norm of residual + dropout(x + bias), also in 8 bits.
#define WITH_RESIDUAL
#include "fp8_norm.cu"
