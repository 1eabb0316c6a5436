#!/bin/sh
# build_kernel.sh IMAGE: builds Debian's source of Linux 6.12 with kernel.config.
set -eu
config=$(realpath "$(dirname "$0")/kernel.config")
mkdir -p "$1.parts"
cd "$1.parts"
apt-get download linux-source-6.12
dpkg-deb --extract ./*.deb .
tar -xf usr/src/linux-source-6.12.tar.xz
export ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu- KCONFIG_ALLCONFIG="$config"
make --silent -C linux-source-6.12 allnoconfig
make --silent -C linux-source-6.12 -j"$(nproc)" Image
mv linux-source-6.12/arch/arm64/boot/Image "$1"
rm -r "$1.parts"
