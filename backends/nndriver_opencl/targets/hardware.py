"""All that kernel generation knows of a device."""

from dataclasses import dataclass, replace

ALIGNMENT = 128
"""Every tensor in device memory starts at a multiple of this many bytes."""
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

    def within_persistent_kernel(self) -> "Hardware":
        return replace(self, persistent=True)

    @property
    def group_size(self) -> int:
        """For kernels with no reason to choose another: a power of two."""
        return min(512 if self.persistent else 128 if self.is_gpu else 64, self._largest_group)

    @property
    def reducing_group_size(self) -> int:
        """For kernels whose work items combine their results: a power of two."""
        return min(self.group_size * (1 if self.persistent else 2), self._largest_group)

    @property
    def _largest_group(self) -> int:
        return 1 << self.max_group_size.bit_length() - 1
