"""The OpenCL back end: the same definitions, as the source of kernels that a device's driver compiles."""
