"""All that kernel generation knows of a device."""

from dataclasses import dataclass, replace

ALIGNMENT = 128
"""Every tensor in device memory starts at a multiple of this many bytes."""
WARP = 32
"""The threads of one of NVIDIA's matrix instructions."""
SHORT_ARITHMETIC, SHORT_BYTES = 10_000_000, 250_000
"""For each compute unit. With more than this, a kernel gains more from having many groups in
flight on a unit, which a persistent one has not, than it loses by a launch.
"""


@dataclass(frozen=True)
class Hardware:
    """A device's size, and the features that probes have found on it."""

    is_gpu: bool
    compute_units: int
    max_group_size: int
    local_bytes: int
    has_ptx: bool = False
    """NVIDIA's inline assembly, with its integer dot products, ordered atomics and clock."""
    has_tensor_cores: bool = False
    resident_groups: int = 0
    """How many groups a persistent kernel has. 0 where groups may not see each other's stores."""
    persistent: bool = False
    """The kernel being written is a stage of a persistent one, and so has its group size."""
    parameter_bytes: int = 1024
    """For all the arguments of a kernel."""
    buffer_bytes: int = 2**63
    """Of the largest buffer that can be allocated."""
    simd_width: int = WARP
    """How many threads a GPU runs in step. Only speed depends on it."""
    divides_exactly: bool = True
    """Float division is correctly rounded. OpenCL allows it an error of 2.5 units."""
    has_half: bool = False
    """`cl_khr_fp16`, with subnormals and rounding to even."""
    dot_extension: str = ""
    """That gives dot products of bytes, other than NVIDIA's."""
    subgroup_extension: str = ""
    persistent_group_size: int = 512

    def within_persistent_kernel(self) -> "Hardware":
        return replace(self, persistent=True)

    def portable(self) -> "Hardware":
        """With nothing but OpenCL 1.2."""
        plain = replace(self, has_ptx=False, has_tensor_cores=False, persistent=False)
        return replace(plain, has_half=False, dot_extension="", subgroup_extension="")

    def spill_factor(self, registers: int) -> float:
        """How many times slower a thread runs for having more values than registers.

        OpenCL does not tell their number. GPUs with narrow SIMD, as Arm's and Intel's, have 64.
        """
        available = 256 if self.simd_width >= WARP else 64
        return max(registers / available, 1) ** 2

    @property
    def group_size(self) -> int:
        """For kernels with no reason to choose another: a power of two."""
        lone = 128 if self.is_gpu else 64
        return min(self.persistent_group_size if self.persistent else lone, self._largest_group)

    @property
    def reducing_group_size(self) -> int:
        """For kernels whose work items combine their results: a power of two."""
        return min(self.group_size * (1 if self.persistent else 2), self._largest_group)

    @property
    def _largest_group(self) -> int:
        return 1 << self.max_group_size.bit_length() - 1
