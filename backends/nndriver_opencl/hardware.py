"""All that kernel generation knows of a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    is_gpu: bool
    compute_units: int
    max_group_size: int
    local_bytes: int
    has_dp4a: bool = False
    """NVIDIA's four-way int8 dot product, reached through inline PTX."""

    @property
    def group_size(self) -> int:
        """For kernels with no reason to choose another: a power of two."""
        return min(128 if self.is_gpu else 64, self._largest_group)

    @property
    def reducing_group_size(self) -> int:
        """For kernels whose work items combine their results: a power of two."""
        return min(2 * self.group_size, self._largest_group)

    @property
    def _largest_group(self) -> int:
        return 1 << self.max_group_size.bit_length() - 1
