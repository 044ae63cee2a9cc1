"""The tokenizer for text that is already ids."""

from collections.abc import Iterable

from megatron.tokenizer.base import Tokenizer


class NullTokenizer(Tokenizer):
    """Reads whole numbers with spaces between them. The last id is end-of-document."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.eod = vocab_size, vocab_size - 1

    def tokenize(self, text: str) -> list[int]:
        try:
            ids = [int(word) for word in text.split()]
        except ValueError:
            raise ValueError(
                f"NullTokenizer reads only whole numbers and spaces, not {text[:40]!r}"
            ) from None
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise ValueError(f"the id {wrong} is outside --vocab-size {self.vocab_size}")
        return ids

    def detokenize(self, ids: Iterable[int]) -> str:
        return " ".join(str(int(token)) for token in ids)

    def pieces(self) -> list[str]:
        return [str(token) for token in range(self.vocab_size)]

    def _identity(self) -> object:
        return self.vocab_size
