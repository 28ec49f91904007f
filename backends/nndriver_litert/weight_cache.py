"""One packed copy of a file's weights, for all its signatures, shapes and sessions."""

import fcntl
import os
import subprocess
import sys
import weakref
from contextlib import ExitStack

from nndriver import limits
from nndriver.budget import Charge
from nndriver.model.content import SEALS, SealedBytes, content_of
from nndriver_litert import c_api
from nndriver_litert.compiled_session import Declined, compile_model, library_path
from nndriver_litert.traits import LiteRTFile

_SUBJECT = "the packed weights"
_SPARE_BYTES = 2**28


class WeightCache:
    """Packed weights in sealed memory, which sessions map."""

    def __init__(self, file: LiteRTFile) -> None:
        self._content = file.content  # The registry's key is its id.
        packing = file.traits.packing
        # XNNPACK packs each layer in a buffer of its own, and then appends that to the cache.
        self._charge = Charge(packing.cached_bytes + packing.largest_bytes, _SUBJECT)
        try:
            self._descriptor = os.memfd_create("weights", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            self.path = f"/proc/self/fd/{self._descriptor}"
            if file.traits.has_other_subgraphs:
                self._fill_in_child(file)
            else:
                with ExitStack() as owner:
                    compile_model(owner, file, cache_path=self.path)
            if not (size := os.fstat(self._descriptor).st_size):
                raise RuntimeError("it has ignored the weight cache")
            # XNNPACK truncates a cache that it finds stale, though other sessions have it mapped.
            fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, SEALS)
        except (OSError, RuntimeError, subprocess.SubprocessError) as error:
            self._charge.release()
            raise Declined(error) from None
        self._charge.resize(size, _SUBJECT)

    def _fill_in_child(self, file: LiteRTFile) -> None:
        """A cache cannot be added to later, so it must hold signatures that nobody has checked.

        LiteRT could crash on those. A sandbox would take longer to start than the packing takes.
        """
        content = content_of(file.content)
        if not isinstance(content, SealedBytes):
            raise RuntimeError("the file is too small for a cache")
        most_bytes = self._charge.size + max(self._charge.room(), 0) + _SPARE_BYTES
        arguments = library_path(), content.descriptor, self.path, most_bytes
        subprocess.run(
            [sys.executable, "-I", "-S", c_api.__file__, *map(str, arguments)],
            pass_fds=[content.descriptor, self._descriptor],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,  # Its end is noticed at once, where `wait` would poll.
            timeout=limits.active.prepare_seconds,
            check=True,
        )


_caches: weakref.WeakValueDictionary[int, WeightCache] = weakref.WeakValueDictionary()


def weight_cache(file: LiteRTFile) -> WeightCache:
    """The one for the file's content. It is freed with its last user."""
    key = id(file.content)
    return _caches.get(key) or _caches.setdefault(key, WeightCache(file))
