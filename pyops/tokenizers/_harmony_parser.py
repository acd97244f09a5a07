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

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END_OF_TEXT = "<|endoftext|>"  # no part of the format, but generation stops at it too
_ENDINGS = ("<|end|>", "<|return|>", "<|call|>", _END_OF_TEXT)
_ROLES = ("system", "developer", "user", "assistant", "tool")
_CONTENT_TYPES = frozenset({"json", "code"})  # those that the model writes without <|constrain|>
# A reply that skips a marker runs on from the prompt's "assistant", or from its channel's name, without a space.
# Any other word is a tool's name only if the rest of a header follows it.
_AUTHOR = re.compile(
    r"\s*(assistant(:[^\s<]+(?=<|\s+to=))?|(?!to=)[^\s<]+(?=\s*(<|$)|\s+(to=|(json|code)$))|(system|developer|user)\b)?"
)
_UNMARKED_AUTHOR = re.compile(r"(\s*assistant(?=<\|channel\|>| to=))?")  # where <|start|> was skipped
_CHANNEL_FIELD = re.compile(r"<\|channel\|>([^\s<]*)")
_CONSTRAIN_FIELD = re.compile(r"<\|constrain\|>\s*([^\s<]*)")
_LEADING_FIELDS = re.compile(
    r"(\s*(<\|channel\|>(analysis|commentary|final|[^\s<]*)|<\|constrain\|>\w*|(?<=\s)to(=[^\s<]*|$)))+"
)
_BARE_TYPE = re.compile(r"\s*(json|code)\b")
_ADDRESS = re.compile(r"python|(functions|browser|container)\..+")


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
        if marker == START:
            text = self._end_message()
            self._has_author = True
            return text
        if marker == MESSAGE:
            self._current = _parse_header(self._take_text(), self._has_author)
            self._in_content = True
            return self._current.content
        self._pieces.append(self._detokenizer.push(token_id))
        return ""

    def finish(self) -> str:
        """Ends a reply that was cut short, so that `messages` holds all of it, and returns any last content."""
        return self._end_message()

    def _end_message(self) -> str:
        if self._in_content and self._current:
            text = self._detokenizer.finish()
            message = replace(self._current, content=self._current.content + self._take_text() + text)
        else:
            message = _parse_headless(self._take_text(), self._has_author)
            text = "" if message.content.isspace() else message.content
        if self._in_content or text:
            self.messages.append(message)
        self._current = message if text else None
        self._in_content = self._has_author = False
        return text

    def _begin_text(self) -> None:
        self._pieces: list[str] = []
        self._detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)

    def _take_text(self) -> str:
        text = "".join(self._pieces) + self._detokenizer.finish()
        self._begin_text()
        return text


def marker_ids(tokenizer: TokenizerLike) -> dict[int, str]:
    """The markers that delimit messages, by id."""
    markers = {}
    for marker in (START, CHANNEL, MESSAGE, *_ENDINGS):
        index = tokenizer.convert_tokens_to_ids(marker)
        if index is not None and tokenizer.convert_ids_to_tokens(index) == marker:
            markers[index] = marker
        elif marker != _END_OF_TEXT:
            raise ValueError(f"this is not a harmony (GPT-OSS) vocabulary: it has no {marker} token")
    return markers


def _parse_header(header: str, has_author: bool) -> HarmonyMessage:
    """Reads `author to=recipient<|channel|>channel content_type`, where the recipient may also follow the channel.

    Other words call no tool. They are what the model began to say, and become the content.
    """
    prefix = _author_of(header, has_author)
    author = prefix.strip()
    role, _, name = author.partition(":") if author.partition(":")[0] in (*_ROLES, "") else ("tool", "", author)
    channel = match[1] or None if (match := _CHANNEL_FIELD.search(header)) else None
    text = _CHANNEL_FIELD.sub(" ", header.removeprefix(prefix))
    constraints = [CONSTRAIN + kind for kind in _CONSTRAIN_FIELD.findall(text)]
    text = _CONSTRAIN_FIELD.sub(" ", text).strip()

    words = text.split()
    if _names_a_tool(channel, words + constraints):
        words[0] = f"to={words[0]}"
    recipient = next((word.removeprefix("to=") for word in words if word.startswith("to=")), None)
    others = [word for word in words if not word.startswith("to=")]
    message = HarmonyMessage(role or "assistant", channel, name=name or None)
    is_call = recipient and channel != "final" and (words[0].startswith("to=") or _ADDRESS.fullmatch(recipient))
    if not is_call and not _CONTENT_TYPES.issuperset(others):
        return replace(message, content_type=next(reversed(constraints), None), content=f"{text} ")
    if message.role == "assistant" and recipient in _ROLES:  # it speaks to someone, and calls no tool
        recipient = None
    return replace(message, recipient=recipient or None, content_type=next(reversed(others + constraints), None))


def _author_of(header: str, has_author: bool) -> str:
    match = (_AUTHOR if has_author else _UNMARKED_AUTHOR).match(header)
    return match[0] if match else ""


def _names_a_tool(channel: str | None, words: list[str]) -> bool:
    """Whether a header's words are a call that lacks only its `to=`."""
    if channel == "final" or not 1 <= len(words) <= 2 or words[0].startswith(("to=", CONSTRAIN)):
        return False
    if _ADDRESS.fullmatch(words[0]):
        return all(word in _CONTENT_TYPES or word.startswith(CONSTRAIN) for word in words[1:])
    return channel == "commentary" and words[1:] in (["json"], [f"{CONSTRAIN}json"])


def _parse_headless(text: str, has_author: bool) -> HarmonyMessage:
    """Reads a message that ended without `<|message|>`: whatever follows the header's fields is its content."""
    author = _author_of(text, has_author)
    end = fields.end() if (fields := _LEADING_FIELDS.match(text, len(author))) else len(author)
    message = _parse_header(text[:end], has_author)
    if message.recipient and (kind := _BARE_TYPE.match(text, end)):
        message, end = replace(message, content_type=kind[1]), kind.end()
    return replace(message, content=text[end:].lstrip() if end else text)
