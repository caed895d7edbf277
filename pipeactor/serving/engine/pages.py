"""Who holds each page of the KV cache, and which texts the pages hold. No I/O."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and, through the previous page's name, all before them."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class PagePool:
    """Hands out page numbers. A named page is kept for reuse until its room is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: Counter[int] = Counter()
        self._free: list[int] = []
        self._touched = 0
        """The pages from here on have never been used, and so take no memory on a CPU."""
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()

    @property
    def in_use(self) -> int:
        return len(self._holders)

    def available(self, besides: Iterable[int] = ()) -> int:
        return self.size - self.in_use - sum(page not in self._holders for page in besides)

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is cached."""
        pages = []
        for name in names:
            if name not in self._by_name:
                break
            pages.append(self._by_name[name])
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._holders[page] += 1

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._touched < self.size:
            page, self._touched = self._touched, self._touched + 1
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._by_name[self._names.pop(page)]
        self._holders[page] = 1
        return page

    def name(self, page: int, name: bytes) -> None:
        if name not in self._by_name:
            self._by_name[name], self._names[page] = page, name

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a text's end is evicted before its beginning
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._names:
                    self._evictable[page] = None
                else:
                    self._free.append(page)
