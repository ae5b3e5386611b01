"""The loader's OpenCL back end. It imports pyopencl only when a device is first needed."""
