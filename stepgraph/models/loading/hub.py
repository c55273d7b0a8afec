"""Files of a repository on the Hugging Face Hub.

A file is absent only if the hub says so, or if the cache remembers that it did.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

import httpx
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from stepgraph.config.hub import HubAccess
from stepgraph.models.loading.progress import status_line

_NO_EXIST_FOLDER = ".stepgraph_no_exist"
"""Our markers of absent files, in the repository's cache folder, laid out like `.no_exist`."""
_NO_CONNECTION = (errors.OfflineModeIsEnabled, httpx.ConnectError, httpx.ConnectTimeout)


class HubRepository:
    """Downloads one revision's files, and tells an absent file from an unreachable one."""

    def __init__(self, name: str, revision: str | None, access: HubAccess) -> None:
        self.name = name
        self.revision = revision
        self._token = access.token
        self._cache_dir = access.cache_dir or constants.HF_HUB_CACHE
        self._commit: str | None = None
        """Known once a file has been fetched. From then on the cache is asked before the hub."""

    @property
    def _pinned_revision(self) -> str | None:
        """All files come from the first one's commit, since a branch may move between two."""
        return self._commit or self.revision

    def find(self, filename: str, required_offline: bool = True) -> Path | None:
        """Unless `required_offline`, an uncached file counts as absent without a connection."""
        try:
            if self._commit:
                cached = huggingface_hub.try_to_load_from_cache(
                    self.name, filename, self._cache_dir, revision=self._commit
                )
                if cached is not None:
                    return Path(cached) if isinstance(cached, str) else None
            # huggingface_hub's own bar shows only on a terminal.
            with status_line(f"Downloading {filename} of {self.name}"):
                path = Path(
                    huggingface_hub.hf_hub_download(
                        self.name,
                        filename,
                        revision=self._pinned_revision,
                        cache_dir=self._cache_dir,
                        token=self._token,
                    )
                )
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            if _is_not_found(cause):
                self._remember_absence(filename)
                return None
            if self._is_known_absent(filename):
                return None
            if not required_offline and isinstance(cause, _NO_CONNECTION):
                return None
            raise self._fetch_error(filename, cause or error) from error
        except errors.EntryNotFoundError:
            return None
        except (OSError, httpx.HTTPError, errors.HFValidationError) as error:
            raise self._fetch_error(filename, error) from error
        # The path is snapshots/<commit>/<filename>.
        self._commit = path.parents[filename.count("/")].name
        return path

    def download(self, is_wanted: Callable[[str], bool]) -> Path:
        """The cache's folder for this revision, with the files whose names are wanted."""
        for filename in filter(is_wanted, self._list_files()):
            self.find(filename)
        if self._commit is None:
            raise ValueError(f"{self.name!r} has none of the files that are needed")
        return self._repository_folder() / "snapshots" / self._commit

    def _list_files(self) -> list[str]:
        """Empty offline, and on a mirror that lists nothing. `find` needs no list."""
        try:
            return huggingface_hub.HfApi().list_repo_files(
                self.name, revision=self._pinned_revision, token=self._token
            )
        except (OSError, httpx.HTTPError):
            return []

    def _repository_folder(self) -> Path:
        return Path(self._cache_dir, repo_folder_name(repo_id=self.name, repo_type="model"))

    def _is_known_absent(self, filename: str) -> bool:
        cached = huggingface_hub.try_to_load_from_cache(
            self.name, filename, self._cache_dir, revision=self._pinned_revision
        )
        if cached is not None:
            return not isinstance(cached, str)
        marker = self._absence_marker(filename)
        if marker and marker.is_file():
            return True
        # Newer versions of `hf download` keep a list of the repository's files.
        if not hasattr(huggingface_hub, "get_cached_repo_tree"):
            return False
        try:
            files = huggingface_hub.get_cached_repo_tree(
                self.name, revision=self._pinned_revision, cache_dir=self._cache_dir
            )
        except errors.CachedRepoTreeNotFoundError:
            return False
        return all(file.path != filename for file in files)

    def _remember_absence(self, filename: str) -> None:
        """huggingface_hub records a 404 only if it has the hub's headers, which mirrors omit."""
        if marker := self._absence_marker(filename):
            with contextlib.suppress(OSError):  # the cache may be read-only
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()

    def _absence_marker(self, filename: str) -> Path | None:
        folder = self._repository_folder()
        revision = self._pinned_revision or "main"
        ref_file = folder / "refs" / revision
        commit = ref_file.read_text() if ref_file.is_file() else revision
        if not (folder / "snapshots" / commit).is_dir():
            return None
        return folder / _NO_EXIST_FOLDER / commit / filename

    def _fetch_error(self, filename: str, cause: BaseException) -> ValueError:
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        if self._commit:
            return ValueError(
                f"cannot get {filename} of {self.name!r}: the Hugging Face Hub did not serve it "
                f"({reason}), and the cache does not tell whether it exists. Run once while the "
                "hub can be reached, or pass a folder that holds the model's files"
            )
        return ValueError(
            f"cannot get {filename} of {self.name!r}: it is not a folder here, and the Hugging "
            f"Face Hub did not serve it ({reason}). Check the name and the revision; for a "
            "private or gated model, pass hf_token or run `hf auth login`"
        )


def _is_not_found(error: BaseException | None) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
