"""ppc64le and arm64 guests, which run Linux's POWER and Arm PMUv3 drivers on QEMU's emulated PMUs."""
