"""CPUs, boards, toolchains, and runs on QEMU or the host."""
