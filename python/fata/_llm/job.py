"""One reply: its fata_request, and the transcript in which the library gathers it."""

import ctypes
import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any

from fata import _abi
from fata._library import FataError, NoMemoryError, exception_for, library, quick_library
from fata._llm.options import Settings
from fata._llm.reply import Logprobs, Reply, ToolCall
from fata._llm.start import Start
from fata._llm.tokenizer import Tokenizer, free_with


def derive_seed(seed: int, label: object) -> int:
    """With `seed + index`, a caller who counts seeds up would see samples repeat."""
    return int.from_bytes(hashlib.sha256(f"{seed} {label}".encode()).digest()[:8], "little")


def read_digits(digits: str) -> float:
    """A model may write more digits than Python converts to an int, which must fail no batch."""
    try:
        return int(digits)
    except ValueError:
        return float(digits)


@functools.cache
def transcript_callbacks() -> tuple[Any, Any, Any]:
    return (
        ctypes.cast(library().fata_transcript_on_token, _abi.TokenFn),
        ctypes.cast(library().fata_transcript_on_logprobs, _abi.LogprobsFn),
        ctypes.cast(library().fata_transcript_stops_apply, _abi.StopsApplyFn),
    )


def twin_of(reader: ctypes.c_void_p | None) -> ctypes.c_void_p:
    twin = ctypes.c_void_p(quick_library().fata_reader_twin(reader))
    free_with(twin, "fata_reader_close", reader)
    return twin


class Job:
    """The worker prepares it and the library fills it in. The caller reads it once it has ended."""

    def __init__(
        self,
        start: Start,
        settings: Settings,
        *,
        label: str = "",
        seed_index: int = 0,
        sample: int = 0,
        n: int = 1,
        streams: bool = False,
    ) -> None:
        """label: Names the prompt in errors, if the call has several.
        seed_index: Its place in the list, if it shares the call's seed.
        sample: Its place among the `n` replies to the prompt."""
        self.transcript = _abi.Transcript()
        self._library = quick_library()
        self.prompt, self.settings, self.streams = list(start.prompt), settings, streams
        self._start = start
        self.transcript.reader = self._reader = twin_of(start.reader)
        self._lookahead = twin_of(start.reader if settings.stops else None)
        self.transcript.lookahead = self._lookahead
        self._call_count = 0
        self._label, self._seed_index, self._sample = label, seed_index, sample
        self._has_siblings = n > 1
        self.request = _abi.Request()
        # The first sample scores the prompt for all.
        self._scores_prompt = settings.prompt_logprobs is not None and sample == 0
        self._top_count = 0
        self._last_token: int | None = None

    def __del__(self) -> None:
        self._library.fata_transcript_clear(self.transcript)

    def named(self, error: FataError) -> FataError:
        return type(error)(f"{self._label}: {error}") if self._label else error

    def prepare(self, info: _abi.ModelInfo, tokenizer: Tokenizer | None) -> _abi.Request:
        settings, request = self.settings, self.request
        sampling = settings.sampling(info.sampling.contents, info.vocabulary, self._has_siblings)
        if self._seed_index:
            sampling.seed = derive_seed(sampling.seed, self._seed_index)
        if self._sample:
            sampling.seed = derive_seed(sampling.seed, f"sample {self._sample}")
        for name, value in settings.fields.items():
            setattr(request, name, value)
        request.prompt, request.prompt_count = _abi.int32_array(self.prompt), len(self.prompt)
        request.tokenizer = tokenizer._handle if tokenizer else None
        request.grammar = self._start.grammar
        request.sampling = ctypes.pointer(sampling)
        request.user = ctypes.addressof(self.transcript)
        request.on_token, on_logprobs, request.stops_apply = transcript_callbacks()
        if self._scores_prompt or settings.logprobs is not None:
            request.on_logprobs, request.score_prompt = on_logprobs, self._scores_prompt
            request.top_logprobs = max(settings.logprobs or 0, settings.prompt_logprobs or 0)
            self._top_count = min(request.top_logprobs, info.vocabulary)
        return request

    def streaming(self, send: Callable[[Reply], None], goes_on: Callable[[], bool]) -> Any:
        """An on_token that passes each token on as a delta."""
        gather = self._library.fata_transcript_on_token

        def on_token(user: int, token: int, text: int, length: int) -> bool:
            if not gather(user, token, text, length):
                return False
            if token >= 0 or length:
                send(self._take())
            return goes_on()

        return _abi.TokenFn(on_token)

    def finish(self) -> Reply:
        """The whole reply, or a stream's last delta."""
        request = self.request
        if request.status:
            raise self.named(exception_for(request.status, request.error))
        self._library.fata_transcript_finish(self.transcript)
        if self.transcript.out_of_memory:
            raise self.named(NoMemoryError("no memory for the reply"))
        reply = self._take()
        reply.finish_reason = _abi.Finish(request.finish).name.lower()
        matched = request.matched_stop
        if (tag := self._library.fata_reader_matched_stop(self._lookahead)) >= 0:
            # The reader has ended the request, after the tag's text was passed on.
            matched, reply.finish_reason = tag, "stop"
            before, found, _ = reply.text.rpartition(self.settings.stops[tag].strip())
            reply.text = before if found else reply.text
        if self._call_count and reply.finish_reason == "stop":
            reply.finish_reason = "tool_calls"
        if matched >= 0:
            reply.stop_reason = self.settings.stops[matched]
        elif self._last_token in self.settings.stop_token_ids:
            reply.stop_reason = self._last_token
        reply.cached_tokens = request.cached_tokens
        reply.drafted_tokens = request.drafted_tokens
        reply.accepted_tokens = request.accepted_tokens
        return reply

    def _take(self) -> Reply:
        """Empties the transcript into a reply."""
        t, settings = self.transcript, self.settings
        text = ctypes.string_at(t.text, t.text_length).decode(errors="replace")
        reply = Reply(text=text, tokens=t.tokens[: t.token_count], prompt_tokens=self.prompt)
        first_row = 0
        if self._scores_prompt:
            first_row, self._scores_prompt = len(self.prompt) - 1, False
            reply.prompt_logprobs = [None, *self._rows(0, first_row, settings.prompt_logprobs or 0)]
        if settings.logprobs is not None:
            reply.logprobs = self._rows(first_row, t.token_count, settings.logprobs)
        if t.reader:
            self._take_events(reply)
        if reply.tokens:
            self._last_token = reply.tokens[-1]
        self._library.fata_transcript_clear(t)
        return reply

    def _take_events(self, reply: Reply) -> None:
        t, at, name = self.transcript, 0, ""
        data = ctypes.string_at(t.event_text, t.event_text_length)
        reply.content = reply.reasoning = ""
        for event in t.events[: t.event_count]:
            text = data[at : at + event.length].decode(errors="replace")
            at += event.length
            if event.kind == _abi.EventKind.CONTENT:
                reply.content += text
            elif event.kind == _abi.EventKind.REASONING:
                reply.reasoning += text
            elif event.kind == _abi.EventKind.CALL:
                name = text
            elif event.kind == _abi.EventKind.ARGUMENTS:
                reply.tool_calls += (self._tool_call(name, text),)

    def _tool_call(self, name: str, arguments: str) -> ToolCall:
        """Each earlier call has made the prompt longer, so the ids differ. Mistral's templates take
        only nine letters and digits."""
        self._call_count += 1
        number = len(self.prompt) + self._call_count
        values = json.loads(arguments, parse_int=read_digits)
        return ToolCall(id=f"c{number:08}", name=name, arguments=values)

    def _rows(self, first: int, count: int, top_count: int) -> list[Logprobs]:
        t, width = self.transcript, 1 + self._top_count
        span = slice(first * width, min((first + count) * width, t.logprob_count))
        tokens, values = t.scored_tokens[span], t.logprobs[span]
        end = min(1 + top_count, width)
        return [
            Logprobs(
                token=tokens[at],
                logprob=values[at],
                top=dict(zip(tokens[at + 1 : at + end], values[at + 1 : at + end], strict=True)),
            )
            for at in range(0, len(tokens), width)
        ]
