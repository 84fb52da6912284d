"""Chooses which pieces stay on a disk that cannot hold them all.

Whatever reads a model goes through its layers in order, which is nearly the order of the tensors' names. So the piece
to drop is the one that a reader would come to last.
"""

import re
from collections import deque
from collections.abc import Collection, Iterator

from hubtool.hub.shard import Piece
from hubtool.runtime.text import natural_order

_PIECES_IN_HAND = 3
# The order within a layer is the model's own, so a reader may still want what lies this share of the room behind it.
_LOOK_BACK = 0.25


class Shelf:
    def __init__(self, pieces: list[Piece], room: int) -> None:
        """Vectors are small, so each has its place from the start and is never dropped."""
        self._in_order = sorted(
            (piece for piece in pieces if not piece.is_vector), key=lambda p: (natural_order(p.tensor), p.start)
        )
        self._index = {piece: index for index, piece in enumerate(self._in_order)}
        self._total = 0
        for piece in self._in_order:
            piece.position = self._total
            self._total += piece.size
        self.room, self._filled = room, sum(piece.size for piece in pieces if piece.is_vector)
        self.held: set[Piece] = set()
        self.kept: set[Piece] = set()
        self.owed_to_writer: set[Piece] = set()
        self.owed_to_model: set[Piece] = set()
        self._writer_holds: deque[Piece] = deque(maxlen=_PIECES_IN_HAND)
        self._model_holds: deque[Piece] = deque(maxlen=_PIECES_IN_HAND)

    def add(self, piece: Piece) -> None:
        piece.downloads += 1
        self.held.add(piece)
        self._filled += 0 if piece.is_vector else piece.size

    def remove(self, piece: Piece) -> None:
        self.held.remove(piece)
        self._filled -= 0 if piece.is_vector else piece.size

    def note_use(self, piece: Piece, *, by_writer: bool) -> bool:
        """Whether the reader did not have it in hand before."""
        (self.owed_to_writer if by_writer else self.owed_to_model).discard(piece)
        hand = self._writer_holds if by_writer else self._model_holds
        if piece.is_vector or piece in hand:
            return False
        hand.append(piece)
        return True

    def stop_writing(self) -> None:
        self.owed_to_writer.clear()
        self._writer_holds.clear()

    def ahead_of_writer(self) -> Iterator[Piece]:
        start = self._index[self._writer_holds[-1]] if self._writer_holds else 0
        return (piece for piece in self._in_order[start:] if piece in self.owed_to_writer)

    def ahead_of_model(self, count: int) -> list[Piece]:
        """One that has been downloaded as often as the piece in hand has already had its turn."""
        if not self._model_holds:
            return []
        last = self._model_holds[-1]
        following = self._in_order[self._index[last] + 1 :][:count]
        return [piece for piece in following if piece.downloads < last.downloads]

    def victims(self, piece: Piece, busy: Collection[Piece], *, by_force: bool) -> list[Piece] | None:
        """What to drop to make room for `piece`. Without force, only pieces that no reader is yet to read."""
        short = self._filled + piece.size - self.room
        if short <= 0 or piece.is_vector:
            return []
        hand = self._writer_holds or self._model_holds
        origin = (hand[-1].position if hand else 0) - min(int(self.room * _LOOK_BACK), self._total // 4)
        worth = {held: self._worth(held) for held in self.held if not (held.is_vector or held in busy)}
        candidates = [held for held in worth if by_force or not worth[held]]
        candidates.sort(key=lambda held: (worth[held], -((held.position - origin) % self._total)))
        for count, victim in enumerate(candidates, 1):
            short -= victim.size
            if short <= 0:
                return candidates[:count]
        return None

    def _worth(self, piece: Piece) -> int:
        if piece in self._writer_holds or piece in self._model_holds:
            return 4
        # What is outside the numbered layers, such as an embedding that is tied to the head, is read at both ends.
        if piece in self.kept or (piece.downloads > 1 and not re.search(r"\.\d+\.", piece.tensor)):
            return 3
        if piece in self.owed_to_writer:
            return 2
        return 1 if piece in self.owed_to_model else 0
