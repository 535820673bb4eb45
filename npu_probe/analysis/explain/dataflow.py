"""Which calls made a value and which read it, through views and through writes into a part of a tensor.

A dump links a call to the very values that it was given. After `q[:, -3:] = x` that leaves three gaps: `copy_` names
no destination, its result is only the slice, and the next reader of `q` gets a value that no call has as its result.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from npu_probe.analysis import calls
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record

_MOST_MAKERS = 8  # a cache holds the writes of every earlier token
_MOST_LATER = 16
_Window = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, stride and offset


class Dataflow:
    """The links among the records of one step, which must come in their order."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._records: dict[str | None, Record] = {}
        self._places: dict[Record, int] = {}
        self._readers: dict[Content, list[Record]] = {}
        self._later: dict[Content, list[Content]] = defaultdict(list)  # values that show the same memory
        self._memory: dict[Content, Content] = {}  # the first value that is known to lie there
        self._writers: dict[Content, Record] = {}  # of the values that a write has left, beside its own results
        self._before: dict[Record, Content] = {}  # for a write into a part: the tensor as it was
        self._unread: dict[_Window, Content] = {}  # the latest view of a part
        self._open: dict[tuple[int, str], Record] = {}  # the latest write into a part, by the whole's size and dtype
        for record in records:
            self._add(record)

    def makers(self, content: Content) -> list[Record]:
        """The last call first: views, then what computed their base, or what a write has left as it was."""
        found: dict[Record, None] = {}
        earlier: Content | None = content
        while earlier is not None and len(found) < _MOST_MAKERS:
            write = self._writers.get(earlier)
            maker = write or self._records.get(earlier.producer_name)
            if maker is not None:
                found[maker] = None
            earlier = self._before.get(write) if write else earlier.base or earlier.replaces
        return list(found)

    def readers(self, content: Content) -> list[Record]:
        """Those that were given it, or a view of it, or the tensor that it was written into. In their order."""
        found = {reader for each in self.shown_in(content) for reader in self._readers.get(each, ())}
        view, base = self._records.get(content.producer_name), content.base
        if not found and view is not None and base is not None and base.size == content.size:
            # The readers of a view that changes nothing name its base.
            later = (each for each in self._readers.get(base, ()) if self._places[each] > self._places[view])
            found = {each for each, _ in zip(later, range(_MOST_LATER), strict=False)}
        return sorted(found, key=self._places.__getitem__)

    def shown_in(self, content: Content) -> Iterator[Content]:
        """The value, and the later ones that show its elements."""
        seen, unvisited = {content}, [content]
        while unvisited:
            yield (each := unvisited.pop())
            unvisited += [later for later in self._later.get(each, ()) if later not in seen]
            seen.update(self._later.get(each, ()))

    def _add(self, record: Record) -> None:
        self._records[record.name], self._places[record] = record, len(self._places)
        for value in record.inputs:
            self._meet(value.content)
            self._readers.setdefault(value.content, []).append(record)
        for value in record.outputs:
            content = value.content
            if record.kind == "op" and value.written:
                self._add_write(record, value.path, content)
            elif record.kind == "op" or content.producer_name != record.name:
                self._meet(content, is_made=content.producer_name == record.name)
            else:  # a module is taken for the maker of a result that no operator has read since a write
                write = self._open.get((content.size, content.line.dtype))
                self._meet(content, write=write if write is not None and _is_inside(write, record) else None)
            if calls.is_view(record) and content.base is not None and content.size < _whole(content).size:
                self._unread[_window(content)] = content

    def _meet(self, content: Content, is_made: bool = False, write: Record | None = None) -> None:
        if content in self._memory:
            return
        self._memory[content] = content
        if (source := content.base or content.replaces) is not None:
            self._meet(source)
            self._memory[content] = self._memory[source]
            self._later[source].append(content)
            return
        write = write or (None if is_made else self._records.get(content.producer_name))
        results = [value.content for value in write.outputs if value.written] if write and write.kind == "op" else []
        if write is None or not results:
            return
        self._writers[content] = write
        for result in results if len(results) == 1 else [each for each in results if each.size == content.size][:1]:
            self._memory[content] = self._memory.get(result, content)
            self._later[result].append(content)
        view = self._unread.get(_window(content))
        if view is not None and self._memory[view] is self._memory[content]:  # it was taken before the write
            self._later[view].append(content)

    def _add_write(self, write: Record, path: str, result: Content) -> None:
        given = next((value.content for value in write.inputs if value.path == path), None)
        if given is None or given.line.status == fmt.DESTINATION:
            given = self._unread.get(_window(result))
            if given is not None and given not in self._readers:
                self._readers[given] = [write]
            else:
                given = None
        self._memory[result] = result if given is None else self._memory[given]
        if given is not None and given.base is not None:
            whole = self._before[write] = _whole(given)
            self._open[whole.size, whole.line.dtype] = write
        for value in write.outputs:
            if value.path == fmt.WRITTEN_PART:
                self._later[value.content].append(result)


def _window(content: Content) -> _Window:
    return content.line.shape, content.line.stride, content.line.offset


def _whole(content: Content) -> Content:
    while content.base is not None:
        content = content.base
    return content


def _is_inside(record: Record, module: Record) -> bool:
    outer = record.parent
    while outer is not None and outer is not module:
        outer = outer.parent
    return outer is module
