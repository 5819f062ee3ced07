"""Makes a code object of empty kernels. It assembles, since compiling thousands takes minutes.

usage: named-kernels NAMES OUT PADDING

NAMES is a file with a symbol on each line. PADDING is a number of bytes to add to the code.
"""

import subprocess
import sys
from pathlib import Path

KERNEL = """
.text
.globl "{0}"
.protected "{0}"
.p2align 8
.type "{0}",@function
"{0}": s_endpgm
.rodata
.p2align 6
.amdhsa_kernel "{0}"
.amdhsa_kernarg_size 32
.amdhsa_next_free_vgpr 1
.amdhsa_next_free_sgpr 1
.amdhsa_accum_offset 4
.end_amdhsa_kernel
"""


def main(names: str, out: str, padding: str, *assembler: str) -> None:
    source = "".join(map(KERNEL.format, Path(names).read_text().splitlines()))
    source += f".text\n.zero {int(padding)}\n"
    subprocess.run([*assembler, "-o", out, "-"], input=source.encode(), check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
