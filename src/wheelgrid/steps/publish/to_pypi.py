"""Publishing through PyPI's upload API."""

from collections.abc import Iterator
from functools import partial
from itertools import count

from wheelgrid.base.errors import InfrastructureError, PublishRefusedError
from wheelgrid.machine.progress import Notice
from wheelgrid.steps.publish.publisher import ServicePublisher, Upload
from wheelgrid.steps.publish.rule import Permit, Wheel


class PypiPublisher(ServicePublisher):
    def urls(self) -> Iterator[str]:
        return map(self._url, self.names)

    def prepare(self, permit: Permit) -> Upload:
        from wheelgrid.storage.services.pypi import Index

        http, target = self.connect(permit), self.target
        index = Index(target, http)

        def is_there(wheel: Wheel) -> bool:
            if (found := index.sha256_of(wheel.name)) and found != wheel.sha256:
                self.keep_or_refuse(self._url(wheel.name), permit.emit)
            return found is not None

        def attempt(wheel: Wheel, attempts: Iterator[int]) -> bool:
            # Some servers overwrite, and the last attempt may have lost only its response.
            retrying = next(attempts) > 0
            if is_there(wheel):
                return retrying
            if complaint := index.upload(wheel.path, wheel.sha256):
                if is_there(wheel):
                    return retrying
                raise PublishRefusedError(
                    f"{target.name} refused {wheel.name} ({complaint}).",
                    f"If the file is there already, {target.check_url} should list it; set check-url otherwise.",
                )
            found = index.sha256_of(wheel.name)
            if found not in (None, wheel.sha256):
                raise InfrastructureError(f"{self._url(wheel.name)} has other bytes after its upload.", "Remove it.")
            # PyPI checks the digest itself, and its pages lag.
            if not found and not target.public:
                text = f"{target.check_url} does not list {wheel.name} after its upload. Set check-url to pip's URL."
                permit.emit(Notice(text, warning=True))
            return True

        missing = [wheel for wheel in self.wheels.values() if not is_there(wheel)]

        def upload() -> dict[str, bool]:
            written = dict.fromkeys(self.urls(), False)
            for wheel in missing:
                url = self._url(wheel.name)
                written[url] = http.retried(f"upload {url}", partial(attempt, wheel, count()))
            return written

        return upload

    def _url(self, name: str) -> str:
        return f"{self.target.name}/{name}"
