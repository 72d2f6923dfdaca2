#!/usr/bin/env bash
# Judge the SIMD kernels' NEON code on an x86-64 Linux machine, under QEMU.
# Usage: scripts/neon.sh FOLDER [OPTION]...  The options go to `opspec conform cpu`.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p "$1"
folder=$(realpath "$1")
shift

if [[ ! -x $folder/env/bin/python3.12 ]]; then
    micromamba create --quiet --yes --prefix "$folder/env" --platform linux-aarch64 \
        --channel conda-forge python=3.12 sysroot_linux-aarch64 libgomp libstdcxx
fi
.venv/bin/uv pip install --quiet --python .venv --target "$folder/env/lib/python3.12/site-packages" \
    --python-version 3.12 --python-platform aarch64-manylinux_2_28 -e . -e plugins/opspec_cpu

# With -0, `sys.executable` is this launcher, so that the workers are emulated too.
launcher=$folder/env/bin/emulated-python
cat >"$launcher" <<'END'
#!/bin/sh
bin=$(dirname "$0")
exec qemu-aarch64-static -cpu neoverse-n1 -L "$bin/../aarch64-conda-linux-gnu/sysroot" \
    -0 "$0" "$bin/python3.12" "$@"
END
chmod +x "$launcher"

"$launcher" -c '
from opspec_conformance._cli import app
from opspec_cpu.simd import target

assert target.NAME.startswith("aarch64"), target.NAME
app()
' conform cpu --timeout 1200 "$@"
