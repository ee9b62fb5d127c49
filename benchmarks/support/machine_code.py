"""Compile a launch for any card, with or without that card at hand, and read the result."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from fused_logprobs.gpu.cards import Card
from fused_logprobs.gpu.plan import Launch


@dataclass(frozen=True)
class MachineCode:
    """What the compile checks and the tuner read from a compiled kernel."""

    shared_memory: int
    registers: int
    spilled_bytes: int
    tensor_cores: str | None
    """The family of matrix instructions: "wgmma", "tcgen05", "mma" or "mfma"."""
    prefetch: str | None
    """How operands are loaded while earlier ones are multiplied: "tma" or "cp.async"."""
    plain_tf32: bool
    serialized: bool
    """Whether ptxas made each wgmma wait for the one before."""
    skippable_wait: bool
    """Whether a wait for wgmma results sits in a branch of the softmax, so that other paths read too early."""
    scratch_bytes: int = 0
    """Global memory that Triton would ask of an allocator, which the launcher does not set."""
    loops: int = 1
    """A flattened kernel has one."""


@dataclass(frozen=True)
class AbsentDriver:
    """As much of a driver as Triton needs to compile."""

    card: Card

    def get_current_target(self) -> GPUTarget:
        if self.card.arch.startswith("gfx"):
            return GPUTarget("hip", self.card.arch, 64)
        return GPUTarget("cuda", int(self.card.arch.removeprefix("sm_")), 32)

    def get_current_device(self) -> str:
        # Triton keeps a target for each device.
        return self.card.arch

    def get_current_stream(self, device: str) -> int:
        return 0


def compile_launch(launch: Launch, card: Card) -> Any:
    """This process can launch nothing afterwards. The kernel stays in Triton's cache on disk."""
    triton.runtime.driver.set_active(AbsentDriver(card))
    return launch.kernel.warmup(*launch.arguments, grid=(launch.programs,), **launch.options)


def read_machine_code(kernel: Any) -> MachineCode:
    if "amdgcn" in kernel.asm:
        assembly = listing = kernel.asm["amdgcn"]
        registers, spilled = _number(r"\.vgpr_count:", listing), _number("ScratchSize:", listing)
    else:
        assembly = kernel.asm["ptx"]
        listing = _cuobjdump(kernel.asm["cubin"], "-res-usage", *["-sass"] * ("wgmma" in assembly))
        registers, spilled = _number("REG:", listing), _number("STACK:", listing)
    families = {"wgmma": "wgmma.mma_async", "tcgen05": "tcgen05.mma", "mma": "mma.sync", "mfma": "v_mfma"}
    return MachineCode(
        shared_memory=kernel.metadata.shared,
        registers=registers,
        spilled_bytes=spilled,
        tensor_cores=next((name for name, opcode in families.items() if opcode in assembly), None),
        prefetch=_prefetch(kernel.asm["ttgir"], assembly),
        plain_tf32=_has_plain_tf32(kernel.asm["ttir"], assembly),
        serialized=0 < listing.count("HGMMA") <= listing.count("WARPGROUP.ARRIVE"),
        loops=kernel.asm["ttgir"].count("scf.for"),
        scratch_bytes=getattr(kernel.metadata, "global_scratch_size", 0),
        skippable_wait=_has_skippable_wait(kernel.asm["ttgir"]),
    )


def _prefetch(ir: str, assembly: str) -> str | None:
    # A pipeline has a ring of two or more buffers for each operand.
    if not re.search(r"local_alloc.*memdesc<[2-9]x\d+x\d+x", ir):
        return None
    if "cp.async.bulk.tensor" in assembly:
        return "tma"
    return "cp.async" if re.search(r"cp\.async\.wait_group\s+[1-9]", assembly) else None


def _has_plain_tf32(ir: str, assembly: str) -> bool:
    """TF32 instructions are sound only where every matmul asked for three of them."""
    precisions = {"= tf32x3" in line for line in ir.splitlines() if " tt.dot " in line}
    return bool(re.search(r"mma.*[tx]f32|mfma.*xf32", assembly)) and precisions != {True}


def _has_skippable_wait(ir: str) -> bool:
    """A flattened loop's softmax is one block deeper than its matmul. No wait may be deeper still."""
    products = [len(indent) for indent in re.findall(r"^( +)\S+ = ttng.warp_group_dot ", ir, re.MULTILINE)]
    waits = [len(indent) for indent in re.findall(r"^( +)\S+ = ttng.warp_group_dot_wait ", ir, re.MULTILINE)]
    return bool(products) and max(waits, default=0) > max(products) + 2


def _cuobjdump(cubin: bytes, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _number(label: str, text: str) -> int:
    match = re.search(label + r"\s*(\d+)", text)
    if match is None:
        raise ValueError(f"The compiler's report has no {label}")
    return int(match[1])
