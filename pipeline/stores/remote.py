"""One revision of a Hub repository, read by byte ranges.

The Hub's client supplies the endpoint, the token, proxies and time-outs. Its own downloads go to
whole files, so transfers and their retries are ours.
"""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined,unused-ignore]

from deltafin_pipe.checkpoint.identity import SHA256
from deltafin_pipe.readers.formats.headers import header_length
from deltafin_pipe.readers.placement import Holdings
from deltafin_pipe.readers.util.errors import ModelError
from deltafin_pipe.readers.util.logs import log

_T = TypeVar("_T")
_FIRST_ATTEMPTS = 4  # so that having no network is told soon
_ATTEMPTS = 14  # in a row without progress: about five minutes
_PASSING = (408, 425, 429, 500, 502, 503, 504)
_RANGE = re.compile(r"bytes (\d+)-")


class _Stream:
    """A response's body, from `position` in its file."""

    def __init__(self, name: str, position: int, chunks: Iterator[bytes], held: ExitStack) -> None:
        self.name, self.position, self.close = name, position, held.close
        self._chunks, self._rest = chunks, memoryview(b"")

    def take(self, most: int) -> memoryview:
        while not self._rest:
            if (chunk := next(self._chunks, None)) is None:
                raise ConnectionError("the transfer ended early")
            self._rest = memoryview(chunk)
        part, self._rest = self._rest[:most], self._rest[most:]
        self.position += len(part)
        return part

    def finish(self) -> None:
        """Reaching the end of a range lets its connection be used again."""
        next(self._chunks, None)
        self.close()


class Repository:
    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo, self.holdings = repo, Holdings()
        self._stopped = threading.Event()
        self._redirects: dict[str, str] = {}
        self._whole_files: dict[int, _Stream] = {}  # by thread, where the server ignores ranges
        info = self._retry(
            lambda: HfApi().model_info(
                repo,
                revision=revision,
                files_metadata=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ),
            f"revision {revision}" if revision else "the list of files",
            attempts=_FIRST_ATTEMPTS,
        )
        if not info.sha:
            raise ModelError(f"the Hub names no commit for {repo}: check HF_ENDPOINT")
        self.commit = info.sha
        self.files = {file.rfilename: file for file in info.siblings or ()}

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        while self._whole_files:
            self._whole_files.popitem()[1].close()

    def sha256(self, name: str) -> str | None:
        """Mirrors may give it only in a file's own headers, or not at all."""
        if lfs := self.files[name].lfs:
            return lfs.sha256
        found = self._retry(lambda: get_hf_file_metadata(self._url(name)), name).etag
        return found if found and SHA256.fullmatch(found) else None

    def small_file(self, name: str) -> bytes:
        def download() -> bytes:
            with ExitStack() as held:
                data: bytes = self._request(name, {}, held).read()
            file = self.files[name]
            if file.lfs:
                intact = hashlib.sha256(data).hexdigest() == file.lfs.sha256
            else:
                blob = hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False)
                intact = file.blob_id in (None, blob.hexdigest())
            if not intact:
                raise ModelError(
                    f"{name} of {self.repo} does not match the Hub's hash: run this again, and "
                    "check any proxy or HF_ENDPOINT"
                )
            return data

        return self._retry(download, name)

    def header(self, shard: str) -> bytes:
        """Its JSON."""
        size = self.files[shard].size or 2**62
        start = self.read(shard, 0, min(64, size))
        return self.read(shard, 8, header_length(start, size, f"{shard} of {self.repo}"))

    def read(self, shard: str, offset: int, size: int) -> bytes:
        data = bytearray(size)
        self.fetch(shard, [(offset, memoryview(data))])
        return bytes(data)

    def fetch(self, shard: str, parts: list[tuple[int, memoryview]]) -> None:
        """Parts that touch are fetched by one request. A dropped one goes on where it stopped."""
        left = sorted((part for part in parts if part[1]), key=lambda part: -part[0])
        while left:
            self._retry(lambda: self._transfer(shard, left), shard, lambda: left[-1][0])

    def _transfer(self, shard: str, left: list[tuple[int, memoryview]]) -> None:
        """Takes what arrives off the end of `left`."""
        start = stop = left[-1][0]
        for offset, into in reversed(left):
            stop += len(into) if offset == stop else 0
        stream, whole = self._stream(shard, start, stop)
        try:
            while stream.position < stop:
                if self._stopped.is_set():
                    raise ModelError("the download was stopped")
                offset, into = left[-1]
                if stream.position < offset:
                    stream.take(offset - stream.position)
                    continue
                part = stream.take(len(into))
                into[: len(part)] = part
                left[-1] = (offset + len(part), into[len(part) :])
                if len(part) == len(into):
                    left.pop()
        except BaseException:
            stream.close()
            raise
        if whole:
            self._whole_files[threading.get_ident()] = stream
        else:
            stream.finish()

    def _stream(self, shard: str, start: int, stop: int) -> tuple[_Stream, bool]:
        """Also whether it is of the whole file, and so worth keeping for later offsets."""
        if stream := self._whole_files.pop(threading.get_ident(), None):
            if stream.name == shard and stream.position <= start:
                return stream, True
            stream.close()
        with ExitStack() as held:
            wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            response, position = self._request(shard, wanted, held), 0
            if response.status_code == 206:
                match = _RANGE.match(response.headers.get("Content-Range", ""))
                if not match or (position := int(match[1])) > start:
                    raise ConnectionError("the answer is for another range")
            stream = _Stream(shard, position, response.iter_bytes(), held.pop_all())
        return stream, response.status_code != 206

    def _request(self, name: str, headers: dict[str, str], held: ExitStack) -> Any:
        """The Hub counts requests, so the address to which it redirects is used while it lasts."""

        def get(url: str, headers: dict[str, str]) -> Any:
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            return held.enter_context(
                get_session().stream(
                    "GET", url, headers=headers, follow_redirects=True, timeout=timeout
                )
            )

        if url := self._redirects.get(name):
            with suppress(Exception):  # whatever is wrong with it, the Hub gives a new one
                if (response := get(url, headers)).is_success:
                    return response
                response.close()
            self._redirects.pop(name, None)
        response = get(self._url(name), build_hf_headers() | headers).raise_for_status()
        if response.history and "authorization" not in response.request.headers:
            self._redirects[name] = str(response.url)
        return response

    def _url(self, name: str) -> str:
        return hf_hub_url(self.repo, name, revision=self.commit)

    def _retry(
        self,
        action: Callable[[], _T],
        what: str,
        position: Callable[[], int] = int,
        attempts: int = _ATTEMPTS,
    ) -> _T:
        failures, reached = 0, position()
        while True:
            try:
                return action()
            except ModelError:
                raise
            except Exception as error:  # the client's own, its HTTP library's and the system's
                response = getattr(error, "response", None)
                status = getattr(response, "status_code", None)
                cause = f"HTTP {status}" if status else _first_line(error)
                failures, reached = (failures + 1 if position() == reached else 0), position()
                hopeless = constants.HF_HUB_OFFLINE or isinstance(error, ValueError)
                passing = status in _PASSING if status else not hopeless
                wait = max(min(0.1 * 2**failures, 60), _asked_wait(response))
                if passing and failures < (_ATTEMPTS if status else attempts):
                    say = log.warning if wait > 10 else log.info
                    say(f"fetching {what} failed ({cause}): trying again in {wait:.0f} s")
                    if not self._stopped.wait(wait):
                        continue
                raise ModelError(
                    f"cannot fetch {what} of {self.repo} ({cause}): {_remedy(status)}"
                ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _asked_wait(response: Any) -> float:
    headers = getattr(response, "headers", {})
    if (after := headers.get("Retry-After", "")).isdecimal():
        return min(float(after), 600)
    reset = re.search(r"r=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return min(float(reset[1]), 600) if reset else 0


def _remedy(status: int | None) -> str:
    if status in (401, 403):
        return "check the name; if it is private or gated, set HF_TOKEN or run `hf auth login`"
    if status == 404:
        return "check the name and the revision"
    return "check the network, HF_ENDPOINT and HF_HUB_OFFLINE, and run this again to resume"
