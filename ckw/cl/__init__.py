"""From IR to OpenCL C."""
