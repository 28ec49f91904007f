#!/bin/sh
# Runs a sample of the kernels through Intel's compiler and Mesa's Rusticl, both on the CPU.
# The drivers are unpacked under build/, so other programs do not see them. It needs root for apt.
set -eu
intel=$PWD/build/intel mesa=$PWD/build/mesa

[ -d "$intel" ] || micromamba create --yes --quiet --prefix "$intel" --channel conda-forge intel-opencl-rt
if [ ! -d "$mesa/usr" ]; then
    mkdir -p "$mesa"
    apt-get update -qq
    (cd "$mesa" && apt-get download -qq mesa-opencl-icd)
    DEBIAN_FRONTEND=noninteractive apt-get satisfy -y -qq --no-install-recommends \
        "$(dpkg-deb --field "$mesa"/*.deb Depends)" >/dev/null
    dpkg-deb --extract "$mesa"/*.deb "$mesa"
fi

sample() {
    env NNDRIVER_REQUIRE_OPENCL=1 "$@" .venv/bin/pytest -q \
        tests/backends/opencl/kernels/test_any_device.py \
        tests/backends/opencl/runtime/test_discovery.py::test_extensions_that_the_device_lists_are_used \
        tests/formats/tflite/test_builtins.py::test_opencl
}
# Intel's needs a later libstdc++ than Debian's.
sample NNDRIVER_DEVICE=intel OCL_ICD_VENDORS="$intel/etc/OpenCL/vendors" \
    LD_PRELOAD="$intel/lib/libstdc++.so.6"
sample NNDRIVER_DEVICE=rusticl OCL_ICD_VENDORS="$(echo "$mesa"/usr/lib/*/libRusticlOpenCL.so.1)" \
    RUSTICL_ENABLE=llvmpipe
