"""Uploads a model to the Hugging Face Hub, in one commit."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from graftlm.core.errors import GraftError, OutputError, ResourceError, SettingError, first_line
from graftlm.core.messages import note, warn
from graftlm.model.graft import Graft
from graftlm.storage.card import is_edited
from graftlm.storage.folder import CARD
from graftlm.storage.models import networks
from graftlm.storage.sharing import HUB_NAME, save_for_others


@dataclass(frozen=True)
class Repository:
    name: str
    private: bool = True
    token: str | None = None

    def check(self) -> list[str] | None:
        """Raises what is sure to stop an upload. It returns the repository's files, or None if there is none yet."""
        if not HUB_NAME.fullmatch(self.name):
            raise SettingError(f"{self.name!r} is no name on the Hub.", "Give OWNER/NAME, where OWNER is your user.")
        if not (self.token or get_token()):
            raise ResourceError("An upload needs a token that may write.", "Run `hf auth login`, or set HF_TOKEN.")
        with self._asking():
            user = self._api.whoami()
            owners = [user["name"], *(group["name"] for group in user.get("orgs", ()))]
            try:
                found = self._api.model_info(self.name)
            except RepositoryNotFoundError:
                if self.name.partition("/")[0].lower() not in map(str.lower, owners):
                    fix = f"Its owner must be {' or '.join(owners)}."
                    raise SettingError(f"You cannot make {self.name}.", fix) from None
                return None
        if self.private and not found.private:
            fix = "Add --public, or choose another."
            raise OutputError(f"{self.name} is public, so anyone could get the model.", fix)
        return [file.rfilename for file in found.siblings or ()]

    def push(self, model: Graft, card: Path | None = None) -> str:
        """Returns the model's address. `card` is uploaded in place of the generated one, if someone has edited it."""
        files = self.check()
        with tempfile.TemporaryDirectory(prefix="graftlm-", ignore_cleanup_errors=True) as scratch:
            # A network in a local folder is nowhere else, so it goes along.
            is_local = any(not (part.tuned or part.reference.revision) for part in networks(model))
            held = save_for_others(model, folder := Path(scratch), self.name, model.self_contained or is_local, False)
            paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
            readers = "It is private." if self.private else "Anyone can get it, unless it was private before."
            warn(f"{self.name} will hold values from your data: {held}. {readers}")
            with self._asking():
                if card and is_edited(card):
                    paths[CARD] = card
                elif CARD in (files or ()) and is_edited(Path(self._api.hf_hub_download(self.name, CARD))):
                    note(f"The card of {self.name} was edited, so it stays, and may describe the earlier model.")
                    del paths[CARD]
                self._commit(paths, files)
        note(f"Pushed the model to {(address := f'{self._api.endpoint}/{self.name}')}.")
        return address

    def _commit(self, paths: dict[str, Path], files: list[str] | None) -> None:
        operations: list[Any] = [CommitOperationAdd(name, path) for name, path in sorted(paths.items())]
        operations += [CommitOperationDelete(name) for name in files or () if name.startswith("graftlm-weights-")]
        if files is None:
            self._api.create_repo(self.name, private=self.private)
        try:
            self._api.create_commit(self.name, operations, commit_message="Upload a graftlm model")
        except BaseException:
            with suppress(Exception):  # The repository goes only if it was made for this, and has got nothing.
                if files is None and not set(self.check() or ()) - {".gitattributes"}:
                    self._api.delete_repo(self.name)
            raise

    @property
    def _api(self) -> HfApi:
        return HfApi(token=self.token)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except GraftError:
            raise
        except Exception as error:  # The Hub client's errors share no base class.
            reason = getattr(error.__cause__, "server_message", None) or getattr(error, "server_message", None)
            fix = f"Check the connection and that your token may write. Then run `graftlm push DIR {self.name}`."
            fault = f"Cannot push to {self.name}: {(reason or first_line(error)).rstrip('.')}."
            raise OutputError(fault, fix) from error
