"""Transcribing many files at once, on an engine whose calls block."""

import contextlib
import itertools
import logging
import numbers
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

from stepgraph.config import checks
from stepgraph.models.speech import SpeechModel
from stepgraph.runtime.client import EngineClient, UseTqdm
from stepgraph.runtime.multimodal.audio.reader import AudioReader, is_pair
from stepgraph.runtime.multimodal.sources import is_encoded
from stepgraph.runtime.text.tokenizer import require_tokenizer
from stepgraph.transcription.cutting import Clip, cut_into_clips
from stepgraph.transcription.decoding import ClipDecoder
from stepgraph.transcription.options import check_options, require_speech_model
from stepgraph.transcription.outputs import Transcription
from stepgraph.transcription.recording import ClipRequest, Recording

logger = logging.getLogger("stepgraph")

_MAX_CLIPS_PER_REPLICA = 128
"""In the engine at once. Each takes a few MB of the host's memory, and more would be no faster."""
_NUM_READERS = 8
_CLIPS_PER_READ = 4


def transcribe(
    client: EngineClient, files: Any, use_tqdm: UseTqdm, **options: Any
) -> list[Transcription]:
    """`LLM.transcribe`."""
    sources = _as_several(files)
    results = transcribe_unordered(client, sources, **options)
    make_bar: Callable[..., Any] = use_tqdm if callable(use_tqdm) else tqdm
    by_position = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(results))
        if use_tqdm:
            total = len(sources) if isinstance(sources, Sized) else None
            bar = make_bar(total=total, desc="Transcribing", unit="file")
            stack.callback(bar.close)
        for position, result in results:
            by_position[position] = result
            if result.error is not None:
                logger.warning("file %d was not transcribed: %s", position, result.error)
            if use_tqdm:
                bar.update()
    return [by_position[position] for position in range(len(by_position))]


def transcribe_unordered(
    client: EngineClient, files: Any, **options: Any
) -> Generator[tuple[int, Transcription], None, None]:
    """`LLM.transcribe_unordered`. The options are checked at once."""
    info = client.executor.info
    require_speech_model(info)
    tokenizer = require_tokenizer(client.executor.tokenizer())
    decoder = ClipDecoder(check_options(info, client.config, tokenizer, **options), tokenizer)
    return _Batch(client, decoder, _as_several(files)).run()


def _as_several(files: Any) -> Iterable[Any]:
    is_array = hasattr(files, "ndim") and getattr(files.dtype, "kind", "f") in "fiu"
    is_samples = isinstance(files, list) and files and isinstance(files[0], numbers.Number)
    if is_encoded(files) or is_pair(files) or is_array or is_samples:
        return [files]
    if isinstance(files, Mapping) or hasattr(files, "read") or not isinstance(files, Iterable):
        checks.refuse("files", "a path, bytes, (samples, rate), or several of these", files)
    return files


class _File:
    """Owns a file's reader, which runs in a thread, and its progress."""

    def __init__(self, position: int, source: Any, decoder: ClipDecoder) -> None:
        self.position = position
        self.recording = Recording(decoder)
        self.clips = _read_clips(source, decoder.options.model)
        self.is_read = False
        self.has_failed = False

    def read(self) -> list[Clip]:
        """Fewer than `_CLIPS_PER_READ` only at the end."""
        return list(itertools.islice(self.clips, _CLIPS_PER_READ))


def _read_clips(source: Any, model: SpeechModel) -> Generator[Clip, None, None]:
    with contextlib.closing(AudioReader(source, model.sample_rate)) as reader:
        yield from cut_into_clips(reader.blocks(), model.sample_rate, model.max_samples)


class _Batch:
    """Keeps the engine supplied with clips, from a few files at a time, in bounded memory.

    Threads decode the files ahead. Their clips are taken in a fixed order, so that a call's batches
    and results do not depend on timing.
    """

    def __init__(self, client: EngineClient, decoder: ClipDecoder, sources: Iterable[Any]) -> None:
        self._client = client
        self._decoder = decoder
        self._sources = enumerate(sources)
        self._max_clips = min(
            2 * client.executor.info.max_num_seqs,
            _MAX_CLIPS_PER_REPLICA * client.config.data_parallel_size,
        )
        self._readers = ThreadPoolExecutor(_NUM_READERS, "stepgraph-audio")
        self._reads: deque[tuple[_File, Future[list[Clip]]]] = deque()
        self._files: list[_File] = []  # those without a result
        self._running: dict[Any, tuple[_File, ClipRequest]] = {}  # by the executor's handle
        self._output_queue: deque[Any] = deque()
        self._results: deque[tuple[int, Transcription]] = deque()

    def run(self) -> Generator[tuple[int, Transcription], None, None]:
        try:
            while True:
                self._open_files()
                if self._reads and self._num_clips() < self._max_clips:
                    self._take_read()
                elif self._running:
                    self._take_output()
                else:
                    return
                while self._results:
                    yield self._results.popleft()
        finally:
            if not self._client.is_closed:
                self._client.executor.end_call(list(self._running))
            self._readers.shutdown(cancel_futures=True)
            for file, _ in self._reads:
                file.clips.close()

    def _num_clips(self) -> int:
        """A clip that waits for its language has no request, and a failed file leaves its own."""
        num_unfinished = sum(file.recording.num_unfinished_clips for file in self._files)
        return max(num_unfinished, len(self._running))

    def _open_files(self) -> None:
        for position, source in itertools.islice(self._sources, _NUM_READERS - len(self._reads)):
            file = _File(position, source, self._decoder)
            self._files.append(file)
            self._reads.append((file, self._readers.submit(file.read)))

    def _take_read(self) -> None:
        file, read = self._reads.popleft()
        if file.has_failed:
            read.exception()  # waits, since a generator that is running cannot be closed
            file.clips.close()
            return
        with self._ending_file(file):
            clips = read.result()
            file.is_read = len(clips) < _CLIPS_PER_READ
            if not file.is_read:
                self._reads.append((file, self._readers.submit(file.read)))
            self._submit(file, [x for clip in clips for x in file.recording.add_clip(clip)])

    def _take_output(self) -> None:
        handle, output = self._client.executor.next_output(self._output_queue)
        file, request = self._running.pop(handle)
        if not file.has_failed:
            with self._ending_file(file):
                self._submit(file, file.recording.add_output(request, output))

    def _submit(self, file: _File, requests: list[ClipRequest]) -> None:
        if requests:
            handles = self._client.executor.prepare([request.raw for request in requests])
            for handle, request in zip(handles, requests, strict=True):
                self._running[handle] = (file, request)
            self._client.executor.submit(handles, self._output_queue)

    @contextlib.contextmanager
    def _ending_file(self, file: _File) -> Iterator[None]:
        """Gives the file its result if the block finishes it, or raises a `ValueError`."""
        try:
            yield
        except ValueError as error:
            file.has_failed = True
            result = Transcription.failed(error)
        else:
            if not file.is_read or file.recording.num_unfinished_clips:
                return
            result = file.recording.transcription()
        self._files.remove(file)
        self._results.append((file.position, result))
