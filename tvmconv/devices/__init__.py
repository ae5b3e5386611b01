"""The machines that measure kernels: this one, and boards reached over TVM's RPC."""
