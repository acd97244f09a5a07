"""Reading GPT-OSS's replies as they stream.

A reply is a series of messages. The prompt ends with the first one's `<|start|>assistant`:

    <|channel|>analysis<|message|>Look it up.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Brest"}<|call|>
"""

import operator
import re
from dataclasses import dataclass, replace

from ._detokenizer import Detokenizer
from ._protocol import TokenizerLike

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDINGS = ("<|end|>", "<|return|>", "<|call|>")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHANNEL_FIELD = re.compile(r"<\|channel\|>([^\s<]*)")


@dataclass(frozen=True)
class HarmonyMessage:
    """One message of a reply.

    Attributes:
        channel: `analysis` for reasoning, `final` for the answer, `commentary` for most tool calls and remarks on them.
        recipient: The tool that is called, such as `functions.tide`, or None.
        content_type: The format of a call's arguments, such as `<|constrain|>json`, or None.
        name: The tool that speaks, when `role` is `tool`.
    """

    role: str = "assistant"
    channel: str | None = None
    recipient: str | None = None
    content_type: str | None = None
    content: str = ""
    name: str | None = None


class HarmonyParser:
    """Splits one reply into reasoning, final answer and tool calls, token by token.

    A model may write anything, so a malformed reply is read as well as it can be and never raises.

    Attributes:
        messages: The messages that have ended.
    """

    def __init__(self, tokenizer: TokenizerLike) -> None:
        self.messages: list[HarmonyMessage] = []
        self._tokenizer = tokenizer
        self._markers = marker_ids(tokenizer)
        self._current: HarmonyMessage | None = None  # the header of the message whose text was last returned
        self._in_content = False
        self._has_author = False  # only after <|start|>; otherwise the author is the assistant
        self._begin_text()

    @property
    def channel(self) -> str | None:
        """The channel of the text that `push` is returning; None between messages."""
        return self._current.channel if self._current else None

    @property
    def recipient(self) -> str | None:
        """The tool that this text is addressed to, if any."""
        return self._current.recipient if self._current else None

    def push(self, token_id: int) -> str:
        """Takes the next id, and returns the content that it adds. Headers and markers give none."""
        marker = self._markers.get(operator.index(token_id))
        if marker in _ENDINGS:
            return self._end_message()
        if self._in_content:
            self._pieces.append(self._detokenizer.push(token_id))
            return self._pieces[-1]

        self._current = None
        if marker == _START:
            self._begin_header(has_author=True)
        elif marker == _MESSAGE:
            self._current = _parse_header(self._take_text(), self._has_author)
            self._in_content = True
        else:
            self._pieces.append(self._detokenizer.push(token_id))
        return ""

    def finish(self) -> str:
        """Ends a reply that was cut short, so that `messages` holds all of it, and returns any last content."""
        if self._in_content:
            return self._end_message()
        self._current = None
        if self._has_author or _CHANNEL in "".join(self._pieces):  # cut inside a header, before any content
            self._begin_header(has_author=False)
        return self._end_message()

    def _end_message(self) -> str:
        if self._in_content and self._current:
            text = self._detokenizer.finish()
            message = replace(self._current, content=self._take_text() + text)
        else:
            message = _parse_headless(self._take_text(), self._has_author)
            text = message.content
        if self._in_content or text:
            self.messages.append(message)
        self._current = message if text else None
        self._begin_header(has_author=False)
        return text

    def _begin_header(self, *, has_author: bool) -> None:
        self._in_content = False
        self._has_author = has_author
        self._begin_text()

    def _begin_text(self) -> None:
        self._pieces: list[str] = []
        self._detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)

    def _take_text(self) -> str:
        text = "".join(self._pieces) + self._detokenizer.finish()
        self._begin_text()
        return text


def marker_ids(tokenizer: TokenizerLike) -> dict[int, str]:
    """The markers that delimit messages, by id."""

    def id_of(marker: str) -> int | None:
        index = tokenizer.convert_tokens_to_ids(marker)
        return index if index is not None and tokenizer.convert_ids_to_tokens(index) == marker else None

    markers = {}
    for marker in (_START, _CHANNEL, _MESSAGE, *_ENDINGS):
        if (index := id_of(marker)) is None:
            raise ValueError(f"this is not a harmony (GPT-OSS) vocabulary: it has no {marker} token")
        markers[index] = marker
    if (index := id_of("<|endoftext|>")) is not None:  # generation stops at it too
        markers[index] = _ENDINGS[0]
    return markers


def _parse_header(header: str, has_author: bool) -> HarmonyMessage:
    """Reads `author to=recipient<|channel|>channel content_type`, where the recipient may also follow the channel."""
    channel = match[1] or None if (match := _CHANNEL_FIELD.search(header)) else None
    words = re.sub(r"<\|constrain\|>\s*", f" {_CONSTRAIN}", _CHANNEL_FIELD.sub(" ", header)).split()
    author = words.pop(0) if has_author and words and not words[0].startswith(("to=", _CONSTRAIN)) else "assistant"

    addressed = [word for word in words if word.startswith("to=")]
    recipient = next(iter(addressed or [word for word in words if not word.startswith(_CONSTRAIN)]), None)
    others = [word for word in words if word != recipient and word not in addressed]
    role, _, name = author.partition(":") if author.partition(":")[0] in _ROLES else ("tool", "", author)
    return HarmonyMessage(
        role=role,
        channel=channel,
        recipient=recipient.removeprefix("to=") if recipient else None,
        content_type=others[-1] if others else None,
        name=name or None,
    )


def _parse_headless(text: str, has_author: bool) -> HarmonyMessage:
    """Reads a message that ended without `<|message|>`: whatever follows the header's fields is its content."""
    author = r"[^\s<]*" if has_author else ""
    fields = re.match(rf"{author}(\s*(<\|channel\|>[^\s<]*|<\|constrain\|>\w*|to=[^\s<]+))*", text)
    header = fields[0] if fields else ""
    return replace(_parse_header(header, has_author), content=text[len(header) :].lstrip() if header else text)
