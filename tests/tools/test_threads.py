"""Work that runs ahead of its reader."""

import threading
import weakref

from PIL import Image

from nndriver.tools.media.images import read_photo
from nndriver.tools.threads import in_order


def test_work_starts_on_entry_and_keeps_only_so_far_ahead():
    numbers, done = iter(range(100)), threading.Semaphore(0)
    with in_order(lambda x: done.release() or -x, numbers, threads=2, ahead=20) as results:
        assert all(done.acquire() for _ in range(20))
        assert next(numbers) == 20
        assert [*results] == [-x for x in range(100) if x != 20]


def test_a_photo_that_waits_to_be_drawn_on_holds_no_pixels(tmp_path):
    Image.new("RGB", (30, 20), "red").save(tmp_path / "a.png")
    photo = read_photo(tmp_path / "a.png")
    pixels, whole = weakref.ref(photo.image), photo.whole
    del photo
    assert pixels() is None
    assert whole().getcolors() == [(600, (255, 0, 0))]
