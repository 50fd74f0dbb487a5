"""Errors, warnings and notes that hold the options they mention as structured values.

A `Message` reads as Python (``encoding='cp932'``). `render_message` formats the same message for
another interface (``--encoding cp932``) without parsing any text.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from string.templatelib import Template, convert
from typing import Any, Self


@dataclass(frozen=True)
class Option:
    """A keyword argument that a message mentions, with the value to pass if it suggests one."""

    keyword: str
    value: object = None

    def __str__(self) -> str:
        return self.keyword if self.value is None else f"{self.keyword}={self.value!r}"


type Text = str | Template | Option
"""Input to a `Message`. Interpolate an `Option` or a `Message` in a t-string, not an f-string."""


def _split_text(text: Text) -> Iterator[str | Option]:
    if isinstance(text, Message):
        yield from text.parts
    elif not isinstance(text, Template):
        yield text
    else:
        for part in text:
            if isinstance(part, str):
                yield part
            elif isinstance(part.value, Message | Template | Option) and not part.conversion:
                yield from _split_text(part.value)
            else:
                yield format(convert(part.value, part.conversion), part.format_spec)


class Message(str):
    """The concatenation of some texts, which keeps each `Option` among them.

    Examples
    --------
    >>> message = Message(t"Pass {Option('encoding', 'cp932')}.")
    >>> print(message)
    Pass encoding='cp932'.
    >>> render_message(message, lambda option: f"--{option.keyword} {option.value}")
    'Pass --encoding cp932.'
    """

    parts: tuple[str | Option, ...]

    def __new__(cls, *texts: Text) -> Self:
        parts = tuple(part for text in texts for part in _split_text(text))
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts


def join_texts(separator: str, texts: Iterable[Text]) -> Message:
    """Like `str.join`, but keeping the options."""
    parts = [part for text in texts for part in (separator, text)]
    return Message(*parts[1:])


def render_message(source: str | BaseException, format_option: Callable[[Option], str]) -> str:
    """Return the text of a note, warning or error, with `format_option` applied to each option."""
    message = source.args[0] if isinstance(source, BaseException) and source.args else source
    if not isinstance(message, Message):
        return str(source)
    return "".join(
        format_option(part) if isinstance(part, Option) else part for part in message.parts
    )
