"""Everything that talks to a device, through pyopencl."""
