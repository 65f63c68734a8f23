"""Work between kernels: Python functions of arrays, the libraries that run on the host, and the kernels of users."""
