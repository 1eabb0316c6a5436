"""Booting a kernel in QEMU on a folder of files."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

from harness import CACHE, PACKAGES

ARM64 = "6.12-arm64-64k"
ARM64_PACKAGES = PACKAGES.with_name("package-aarch64")
# With a thread for each CPU, QEMU before 8.1 now and then runs kernel code that has just been patched away, and the
# guest panics with "Oops: int3".
MACHINE = "-accel tcg,thread=single -smp 2 -m 3G -nic none -display none -no-reboot -initrd initrd -serial file:console"
X86_64_BOARD = "qemu-system-x86_64 -cpu max -serial file:said"
# This board has one serial port, so the guest writes to a shared folder.
ARM64_BOARD = "qemu-system-aarch64 -machine virt -cpu max,pauth-impdef=on,sve=off -device virtio-9p-device,fsdev=host,"
ARM64_BOARD += "mount_tag=host -fsdev local,id=host,path=.,security_model=none"


def boot(kernel, folder, settings="", timeout=900):
    """Runs `folder/root/init`, and returns the file that has what the guest wrote to $SAID."""
    subprocess.run("find . | cpio --quiet -o -H newc >../initrd", shell=True, cwd=folder / "root", check=True)
    board, ports = X86_64_BOARD, "console=ttyS0 SAID=/dev/ttyS1"
    if kernel == ARM64:
        board, ports = ARM64_BOARD, "console=ttyAMA0 SAID=/host/said"
    program, *devices = board.split()
    linux = ["-kernel", CACHE / f"kernel-{kernel}", "-append", f"{ports} quiet panic=-1 mitigations=off {settings}"]
    subprocess.run([program, *MACHINE.split(), *devices, *linux], cwd=folder, check=True, timeout=timeout)
    console = (folder / "console").read_text(errors="replace")
    print(console[-4000:])
    assert "Power down" in console, "the guest did not get to its end"
    return folder / "said"


def unpacked(said):
    with tarfile.open(said) as archive:
        return {Path(file.name).name: archive.extractfile(file).read().decode() for file in archive if file.isfile()}


def cached(name, make):
    """Two guests may ask at once."""
    if not (CACHE / name).exists():
        make(part := CACHE / f"{os.getpid()}.{name}")
        part.rename(CACHE / name)
    return CACHE / name


def debian(name, *options):
    return cached(name, lambda part: subprocess.run(["mmdebstrap", *options, "bookworm", part], check=True))


def lay_arm64_debian(root):
    """With CPython, busybox and the files of leakwatch's .deb."""
    options = ["--variant=extract", "--architectures=arm64", "--include=python3,busybox-static,libstdc++6"]
    root.mkdir()
    subprocess.run(["tar", "-xf", debian("arm64-root.tar", *options), "-C", root], check=True)
    subprocess.run(["dpkg-deb", "--extract", next(ARM64_PACKAGES.glob("*.deb")), root], check=True)
    # Compiling the standard library under emulation would take most of a test's time.
    subprocess.run(["/usr/bin/python3", "-m", "compileall", "-q", "-s", root, "-p", "/", root / "usr/lib"], check=True)
    for folder in ["programs", "host"]:
        (root / folder).mkdir()


def install(root, source, destination=None):
    target = root / Path(destination or source).relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
