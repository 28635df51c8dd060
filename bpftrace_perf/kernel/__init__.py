"""The kernel's interfaces. The only package that uses ctypes."""
