#!/bin/sh
# Installs Debian's PoCL, OpenCL for the CPU, if there is no OpenCL driver and no password is needed.
# It never fails: without OpenCL, `nndriver devices` says what to do.
ls /etc/OpenCL/vendors/*.icd >/dev/null 2>&1 && exit 0
command -v apt-get >/dev/null || exit 0
if [ "$(id -u)" = 0 ]; then
    as_root=
elif sudo -n true 2>/dev/null; then
    as_root="sudo -n"
else
    exit 0
fi
echo "Installing pocl-opencl-icd"
$as_root apt-get update -qq
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq pocl-opencl-icd >/dev/null ||
    echo "Could not install pocl-opencl-icd" >&2
